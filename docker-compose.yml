# CPU: docker compose up
# GPU: docker compose up lasttoken-gpu
# vLLM: VLLM_MODEL=org/model VLLM_FLAGS="--tensor-parallel-size 8" docker compose up lasttoken-on-vllm
x-gpus: &gpus
  resources:
    reservations:
      devices:
        - driver: nvidia
          count: all
          capabilities: [gpu]

x-server: &server
  ports:
    - "${LASTTOKEN_PUBLISH:-127.0.0.1:8000}:8000"
  environment:
    # With no key, it takes only requests that name this machine or one of these services.
    - LASTTOKEN_ALLOW_NO_KEY=true
    - LASTTOKEN_ALLOWED_HOSTS=${LASTTOKEN_ALLOWED_HOSTS:-localhost,lasttoken,lasttoken-gpu,lasttoken-on-vllm}
    # Passed on where they are set.
    - LASTTOKEN_MODEL
    - LASTTOKEN_DTYPE
    - LASTTOKEN_RECORD
    - LASTTOKEN_API_KEY
    - LASTTOKEN_ADMIN_KEY
    - HF_TOKEN
  volumes:
    - models:/models
    - data:/data
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # longer than the server's drain

services:
  lasttoken:
    <<: *server
    build: .

  lasttoken-gpu:
    <<: *server
    profiles: [gpu]
    build:
      context: .
      args:
        TORCH: cu130
    deploy: *gpus

  lasttoken-on-vllm:
    <<: *server
    profiles: [vllm]
    build: .
    command: serve --vllm-url http://vllm:8001
    depends_on: [vllm]

  vllm: # its port is not published
    profiles: [vllm]
    build: plugins/vllm
    command: ${VLLM_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --host 0.0.0.0 ${VLLM_FLAGS:-}
    environment:
      - HF_TOKEN
      - VLLM_NO_USAGE_STATS=1
    volumes:
      - vllm-cache:/root/.cache # weights and compiled graphs
    ipc: host # the ranks share memory
    init: true
    restart: unless-stopped
    deploy: *gpus

volumes:
  vllm-cache:
  models:
  data:
