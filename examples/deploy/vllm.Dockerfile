# vLLM's image with UCM added. It is run as vLLM's own is. From the project's root:
#   docker build --file examples/deploy/vllm.Dockerfile --tag ucm-vllm .
ARG BASE=docker.io/vllm/vllm-openai:v0.33.0

FROM ${BASE}
# For a base with CUDA 12, name cuda12.
ARG EXTRAS=cuda13,encryption,s3,valkey
# The base has uv and a C compiler. Its packages keep their versions, or the build fails.
RUN --mount=type=bind,target=/source,rw \
    uv pip list --system --format freeze >/source/installed.txt \
    && uv pip install --system --no-cache --constraints /source/installed.txt "/source[${EXTRAS}]"
