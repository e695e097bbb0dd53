# PostgreSQL, the object store, the API and workers. It needs two passwords in .env: see docs/docker.md.
name: onnxfit

x-onnxfit: &onnxfit
  build:
    context: .
    dockerfile: docker/Dockerfile
    target: cpu
  env_file:
    # For further ONNXFIT_* settings.
    - path: .env
      required: false
  environment:
    ONNXFIT_DATA_DIR: /data
    ONNXFIT_CACHE_DIR: /data/cache
    ONNXFIT_DATABASE_URL: postgresql+psycopg://onnxfit@postgres/onnxfit
    # Kept out of the URL, where some characters would need escaping.
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?choose one in .env, as docs/docker.md shows}
    ONNXFIT_STORAGE_URL: s3://onnxfit
    AWS_ENDPOINT_URL: http://storage:8333
    AWS_ACCESS_KEY_ID: onnxfit
    AWS_SECRET_ACCESS_KEY: &secret ${STORAGE_PASSWORD:?choose one in .env, as docs/docker.md shows}
    # The store is this stack's own, so a cloud's metadata server has nothing to tell.
    AWS_EC2_METADATA_DISABLED: "true"
    # Docker passes the host's proxy settings into containers, and a proxy cannot reach their network.
    no_proxy: storage
  # Reaps what a killed job leaves behind, such as its compiler.
  init: true
  # Longer than ONNXFIT_STOP_SECONDS, which a job has to write its checkpoint.
  stop_grace_period: 60s
  restart: unless-stopped

x-worker: &worker
  <<: *onnxfit
  command: [worker]
  volumes:
    # Only copies and work in progress. Through it, one machine's workers share downloads and divide the cores.
    - worker-scratch:/data
  depends_on:
    api:
      condition: service_healthy
  healthcheck:
    test: [CMD, onnxfit-healthcheck, worker]
    interval: 30s
    timeout: 10s
    start_period: 60s

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: onnxfit
      POSTGRES_PASSWORD: *password
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the image's temporary set-up server already answers on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, onnxfit]
      interval: 5s
      timeout: 5s
      start_period: 30s
    restart: unless-stopped

  storage:
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: storage
    environment:
      AWS_ACCESS_KEY_ID: onnxfit
      AWS_SECRET_ACCESS_KEY: *secret
    command: [/data, onnxfit, 0.0.0.0, "8333"]
    volumes:
      - objects:/data
    init: true
    healthcheck:
      # The port opens once the bucket takes writes.
      test: [CMD, socat, /dev/null, "TCP:127.0.0.1:8333"]
      interval: 5s
      timeout: 5s
      start_period: 60s
    stop_grace_period: 30s
    restart: unless-stopped

  api:
    <<: *onnxfit
    command: [serve, --host, 0.0.0.0, --port, "8000", --workers, "0"]
    volumes:
      - api-scratch:/data
    ports:
      # For this machine only, since keys and data would cross the network unencrypted. Put a proxy with TLS in front.
      - 127.0.0.1:${ONNXFIT_PORT:-8000}:8000
    depends_on:
      postgres:
        condition: service_healthy
      storage:
        condition: service_healthy
    healthcheck:
      test: [CMD, onnxfit-healthcheck, api, "http://127.0.0.1:8000"]
      interval: 10s
      timeout: 10s
      start_period: 60s

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: cuda
    # With no GPU visible this is an error, and not a slow job.
    command: [worker, --per-gpu]
    # NCCL's replicas talk through it, and Docker's default is 64 MB.
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  database:
  objects:
  api-scratch:
  worker-scratch:
