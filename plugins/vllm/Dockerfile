# vLLM's official image, with the plugin.
ARG VLLM=v0.32.0
FROM vllm/vllm-openai:$VLLM

COPY pyproject.toml /src/
COPY lasttoken_vllm /src/lasttoken_vllm
RUN uv pip install --system --no-cache /src && rm -rf /src

EXPOSE 8001
ENTRYPOINT ["lasttoken-vllm", "serve"]
