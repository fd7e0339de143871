# CPU: docker compose up
# GPU: docker compose up lasttoken-gpu
x-server: &server
  ports:
    - "${LASTTOKEN_PUBLISH:-127.0.0.1:8000}:8000"
  environment: # passed on where they are set
    - LASTTOKEN_MODEL
    - LASTTOKEN_DTYPE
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
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  models:
  data:
