# The daemon alone. From the project's root:
#   docker build --file examples/deploy/daemon.Dockerfile --tag ucm .
ARG BASE=docker.io/library/python:3.13-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=encryption,s3,valkey
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv==0.14.0
WORKDIR /source
COPY . .
# Only engines need torch, which would bring gigabytes of CUDA libraries.
RUN echo torch >excluded.txt \
    && uv venv /opt/ucm \
    && uv pip install --python /opt/ucm --no-cache --compile-bytecode --excludes excluded.txt ".[${EXTRAS}]"

FROM ${BASE}
# Mooncake's client links against these, and the extra "mooncake" does not bring them.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libcurl4 libnuma1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/ucm /opt/ucm
# 2000 is also the user "vllm" of vLLM's image. Only engines of the daemon's own user share its memory.
RUN useradd --uid 2000 --create-home ucm \
    && install --directory --owner ucm --mode 755 /run/ucm /var/cache/ucm
USER 2000
# This makes /run/ucm/ucm.sock the default address, which any setting overrides.
ENV PATH=/opt/ucm/bin:$PATH XDG_RUNTIME_DIR=/run
ENTRYPOINT ["ucm"]
CMD ["serve"]
