# Trains on an NVIDIA GPU. Workers score on the CPU either way.
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build --wait
services:
  trainer:
    build:
      args:
        TORCH_BACKEND: ""
    environment:
      FRESHRANK_DEVICE: cuda  # unlike auto, this fails if the GPU is out of reach
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
