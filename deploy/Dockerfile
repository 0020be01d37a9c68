# From the checkout's root:
#   docker build -f deploy/Dockerfile -t samebit:cpu .
#   docker build -f deploy/Dockerfile -t samebit:cuda --build-arg DEVICE=cuda .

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

# One stage for both devices, since buildah 1.28 does not find a stage that is named by an argument's default.
FROM base
ARG DEVICE=cpu
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN case "$DEVICE" in cpu|cuda) ;; *) echo "DEVICE must be cpu or cuda" >&2; exit 1;; esac
# PyPI's torch brings the CUDA libraries and Triton, and the node brings the driver. Triton compiles C when it starts.
RUN if [ "$DEVICE" = cuda ]; then \
      apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/* \
      && pip install "$TORCH"; \
    else \
      pip install ${TORCH_INDEX:+--index-url $TORCH_INDEX} "$TORCH"; \
    fi
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=wheel /wheels /wheels
RUN pip install "$(echo /wheels/samebit-*.whl)[router]"
# Models and Triton's binaries go under the home folder, so that one volume keeps both.
RUN install --directory --owner 10001 --group 10001 /cache
ENV HOME=/cache USER=samebit
USER 10001:10001
EXPOSE 30000
ENTRYPOINT ["launch_server", "--host=::"]
