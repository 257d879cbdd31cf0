# An example worker; build it from the repository's root. For a GPU, give it a base with PyTorch.

ARG BUILD_IMAGE=debian:12-slim
ARG WORKER_IMAGE=python:3.12-slim

# This wheel suits any Python from 3.10 on.
FROM ${BUILD_IMAGE} AS wheel
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends g++ python3-dev python3-pip
COPY . /src
RUN python3 -m pip wheel --quiet --no-deps --wheel-dir /wheels /src

FROM ${WORKER_IMAGE}
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --quiet --no-cache-dir /wheels/*.whl safetensors
COPY deploy/worker/*.py /app/
ENV GPUMEMD_ADDRESS=unix:/run/gpumemd/gpumemd.sock
# A user of its own, in the group of the daemon's socket.
USER 10002:10001
CMD ["python3", "/app/worker.py"]
