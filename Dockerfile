# The build of torch: cpu, or a CUDA build that https://download.pytorch.org/whl/ lists, such as cu130.
# A CUDA build brings its own libraries, so both use the same base image.
ARG TORCH=cpu

FROM python:3.12-slim AS server
ARG TORCH
ARG EXTRAS=datasets,eval,inspect,quantized,ray

# The CPU kernels' threads need libgomp. GPU kernels in Triton are built on first use, which takes a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 $([ "$TORCH" = cpu ] || echo gcc libc6-dev) \
    && rm -rf /var/lib/apt/lists/*
COPY requirements.lock /src/
RUN pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/$TORCH" \
    "$(grep -o '^torch==[0-9.]*' /src/requirements.lock)"

COPY pyproject.toml README.md LICENSE /src/
COPY app /src/app
RUN pip install --no-cache-dir --constraint /src/requirements.lock "/src${EXTRAS:+[$EXTRAS]}" && rm -rf /src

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
    LASTTOKEN_PORT=8000
# GKE mounts the driver here. With the last variable set, a CUDA build that finds no card refuses to start.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000

# The long start period leaves time to download a large model; the first success ends it.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD \
    python -c "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', $LASTTOKEN_PORT); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"

ENTRYPOINT ["lasttoken"]
CMD ["serve"]

# For a protected Hugging Face Inference Endpoint, where the platform checks each caller: --target endpoint
FROM server AS endpoint
ENV LASTTOKEN_ALLOW_NO_KEY=true

FROM server
