# The daemon, its keeper and gpumemctl. The same image runs with or without a GPU: NVIDIA's container
# runtime brings the driver, and nothing else of CUDA is needed. docs/deployment.md has more.

# Both must be the same release of Debian or Ubuntu.
ARG BUILD_IMAGE=debian:12-slim
ARG RUNTIME_IMAGE=debian:12-slim

FROM ${BUILD_IMAGE} AS toolchain
ENV LANG=C.UTF-8
WORKDIR /src
COPY scripts/setup scripts/
RUN scripts/setup build && apt-get install -y -qq --no-install-recommends dpkg-dev file
# Unless the base image has the CUDA Toolkit, NVIDIA's wheels give the compiler and the headers.
RUN [ -e /usr/local/cuda ] || { \
      python3 -m venv /opt/cuda && \
      /opt/cuda/bin/pip install --quiet --no-cache-dir 'cuda-toolkit[crt,cudart,nvcc,nvvm]==13.0.*' && \
      ln -s /opt/cuda/lib/*/site-packages/nvidia/cu13 /usr/local/cuda; }

FROM toolchain AS build
COPY . .
ARG CMAKE_ARGS=
ARG CCACHE_DIR=/var/cache/ccache
RUN --mount=type=cache,target=/var/cache/ccache \
    cmake --preset release -DGPUMEMD_TESTS=OFF -DGPUMEMD_CUDA_ARCHITECTURES=all-major $CMAKE_ARGS && \
    cmake --build --preset release --parallel "$(nproc)" \
      --target gpumemd gpumemd-keeper gpumemctl gpumemd_core gpumemd_testing && \
    cpack --config build/release/CPackConfig.cmake -G DEB

FROM ${RUNTIME_IMAGE}
RUN --mount=type=bind,from=build,source=/src/build/release/packages,target=/packages \
    groupadd --gid 10001 gpumemd && \
    useradd --uid 10001 --gid 10001 --home-dir /nonexistent --shell /usr/sbin/nologin gpumemd && \
    apt-get update -qq && \
    apt-get install -y -qq --no-install-recommends /packages/gpumemd_*.deb && \
    apt-get clean && rm -rf /var/lib/apt/lists/* && \
    install -d -o gpumemd -g gpumemd /run/gpumemd /var/cache/gpumemd && \
    install -d -o gpumemd -g gpumemd -m 700 /run/gpumemd-keeper /var/lib/gpumemd && mkdir /models
ENV CUDA_CACHE_PATH=/var/cache/gpumemd \
    GPUMEMD_ADDRESS=unix:/run/gpumemd/gpumemd.sock \
    GPUMEMD_MODEL_ROOT=/models \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["gpumemctl", "health"]
ENTRYPOINT ["gpumemd"]
