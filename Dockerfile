# The build of torch: cpu, or a CUDA build that https://download.pytorch.org/whl/ lists, such as cu130.
# A CUDA build brings its own libraries, so both use the same base image.
ARG TORCH=cpu

FROM python:3.12-slim
ARG TORCH

# torch's GPU kernels in Triton are built on first use, which takes a C compiler.
RUN if [ "$TORCH" != cpu ]; then \
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*; \
    fi
RUN pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/$TORCH" "torch==2.13.*"

COPY pyproject.toml README.md LICENSE /src/
COPY app /src/app
RUN pip install --no-cache-dir /src && rm -rf /src

RUN useradd --create-home --uid 1000 lasttoken && install -d -o lasttoken -g lasttoken /data /models
USER 1000
WORKDIR /data
ENV HF_HOME=/models \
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
