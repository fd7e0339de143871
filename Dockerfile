# The build of torch: cpu, or a CUDA build that https://download.pytorch.org/whl/ lists, such as cu130.
# A CUDA build brings its own libraries, so both use the same base image.
ARG TORCH=cpu

FROM python:3.12-slim
ARG TORCH

# The CPU kernels' threads need libgomp. GPU kernels in Triton are built on first use, which takes a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 $([ "$TORCH" = cpu ] || echo gcc libc6-dev) \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/$TORCH" "torch==2.13.*"

COPY pyproject.toml README.md LICENSE /src/
COPY app /src/app
RUN pip install --no-cache-dir /src && rm -rf /src

# A platform may choose another user, with no home and no name, so anyone can write where the server does.
RUN useradd --create-home --uid 1000 lasttoken && install -d -m 777 -o lasttoken -g lasttoken /data /models /cache
USER 1000
WORKDIR /data
ENV HF_HOME=/models \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    MPLCONFIGDIR=/cache/matplotlib \
    LASTTOKEN_DATA_DIR=/data \
    LASTTOKEN_HOST=0.0.0.0 \
    LASTTOKEN_PORT=8000 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000

# The long start period leaves time to download a large model; the first success ends it.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD \
    python -c "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', $LASTTOKEN_PORT); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"

ENTRYPOINT ["lasttoken"]
CMD ["serve"]
