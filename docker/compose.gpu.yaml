# Goes on top of compose.yaml, and moves the server to GPUs.
services:
  upwell:
    build:
      dockerfile: docker/Dockerfile.gpu
    # NCCL passes tensor-parallel traffic through shared memory.
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
