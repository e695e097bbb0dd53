# PostgreSQL, the API and a worker: `docker compose up --build`. See docs/docker.md.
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
    ONNXFIT_CACHE_DIR: /cache
    ONNXFIT_DATABASE_URL: postgresql+psycopg://onnxfit@postgres/onnxfit
    # Kept out of the URL, where some characters would need escaping.
    PGPASSWORD: &password ${POSTGRES_PASSWORD:-onnxfit}
  volumes:
    - data:/data
    - cache:/cache
  # Reaps what a killed job leaves behind, such as its compiler.
  init: true
  # Longer than ONNXFIT_STOP_SECONDS, which a job has to write its checkpoint.
  stop_grace_period: 60s
  restart: unless-stopped

x-worker: &worker
  <<: *onnxfit
  command: [worker]
  depends_on:
    api:
      condition: service_healthy
  healthcheck:
    test: [CMD, onnxfit-healthcheck, worker, "http://api:8000"]
    interval: 15s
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

  api:
    <<: *onnxfit
    command: [serve, --host, 0.0.0.0, --port, "8000", --workers, "0"]
    ports:
      # For this machine only: the API has no keys yet.
      - 127.0.0.1:${ONNXFIT_PORT:-8000}:8000
    depends_on:
      postgres:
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
    # Named, so that a GPU that is not visible is an error and not a slow job.
    command: [worker, --device, "cuda:0"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  database:
  data:
  cache:
