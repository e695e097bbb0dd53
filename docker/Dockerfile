# Two images, each of which runs the API, a worker or both. From the top of the checkout:
#
#     docker build --file docker/Dockerfile --target cpu --tag onnxfit:cpu .
#     docker build --file docker/Dockerfile --target cuda --tag onnxfit:cuda .

# The object store of docker-compose.yml.
FROM chrislusf/seaweedfs:4.18 AS storage
RUN apk add --no-cache socat
COPY --chmod=755 docker/storage.sh /usr/local/bin/onnxfit-storage
USER seaweed
ENTRYPOINT ["onnxfit-storage"]


FROM python:3.11-slim-bookworm AS slim
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# onnxfit turns telemetry off for itself. These cover whatever else is run in the image.
ENV ORT_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0 HF_HUB_DISABLE_TELEMETRY=1


FROM slim AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY alembic alembic
COPY service service
RUN pip wheel --no-deps --wheel-dir /wheels .


FROM slim AS base
# The kernels are built for the processor that runs them, so the compiler stays in the image.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --create-home onnxfit \
    && install --directory --owner onnxfit --group onnxfit --mode 700 /data /cache
COPY --chmod=755 docker/healthcheck.py /usr/local/bin/onnxfit-healthcheck
ENV ONNXFIT_DATA_DIR=/data ONNXFIT_CACHE_DIR=/cache
WORKDIR /home/onnxfit
EXPOSE 8000
ENTRYPOINT ["onnxfit"]
CMD ["serve", "--host", "0.0.0.0"]


# In both images torch has a layer of its own, so that a change to onnxfit does not download it again.

FROM base AS cuda
# PyPI's torch for Linux brings its CUDA libraries, and the host's container toolkit mounts the driver.
ARG TORCH_INDEX_URL=https://pypi.org/simple
RUN pip install --index-url "$TORCH_INDEX_URL" torch torchvision
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install "$(echo /wheels/*.whl)[postgres,s3,text]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001


FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch torchvision
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install "$(echo /wheels/*.whl)[postgres,s3,text]"
USER 10001
