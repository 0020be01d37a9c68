# From the checkout's root:
#   docker build -f deploy/Dockerfile -t samebit:cpu .
#   docker build -f deploy/Dockerfile -t samebit:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu
ARG TORCH=torch==2.13.0

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /venv
ENV PATH=/venv/bin:$PATH

# The wheel has the kernels for every instruction set, whatever CPU builds it.
FROM base AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY pyproject.toml CMakeLists.txt README.md LICENSE /src/
COPY samebit /src/samebit
COPY frontend /src/frontend
COPY tokenizer_manager /src/tokenizer_manager
COPY scheduler /src/scheduler
COPY detokenizer /src/detokenizer
COPY kernels /src/kernels
RUN pip wheel --no-deps --wheel-dir /wheels /src

FROM base AS cpu
ARG TORCH
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install ${TORCH_INDEX:+--index-url $TORCH_INDEX} "$TORCH"

# PyPI's torch brings the CUDA libraries and Triton, and the node brings the driver. Triton compiles C when it starts.
FROM base AS cuda
ARG TORCH
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install "$TORCH"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
COPY --from=wheel /wheels /wheels
RUN pip install "$(echo /wheels/samebit-*.whl)[router]"
# Models and Triton's binaries go under the home folder, so that one volume keeps both.
RUN install --directory --owner 10001 --group 10001 /cache
ENV HOME=/cache USER=samebit
USER 10001:10001
EXPOSE 30000
ENTRYPOINT ["launch_server", "--host=::"]
