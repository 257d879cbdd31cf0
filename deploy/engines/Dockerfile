# An engine's official image with the gpumemd package. Build it from the repository's root.

ARG BUILD_IMAGE=debian:12-slim
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.36.0

FROM ${BUILD_IMAGE} AS wheel
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends g++ python3-dev python3-pip
COPY . /src
RUN python3 -m pip wheel --quiet --no-deps --wheel-dir /wheels /src

FROM ${ENGINE_IMAGE}
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --quiet --no-cache-dir /wheels/*.whl
# Without bytecode, each new container would compile every module that it imports. Some packages
# have files for other Pythons, which do not compile.
RUN python3 -m compileall -qq -j 0 $(python3 -c 'import site; print(*site.getsitepackages())') || true
ENV GPUMEMD_ADDRESS=unix:/run/gpumemd/gpumemd.sock HOME=/tmp USER=engine
# The user for which vLLM's image is prepared. It also needs group 10001, that of the socket.
USER 2000:0
