# docker compose up                  builds a model on the GPU, then serves it
# docker compose --profile cpu up    the same without a GPU
# docker compose run --rm bench      puts the GPU server under load
#
# docs/how-to/deploy-with-compose.md describes PRESET, WEIGHTS, BACKEND, IMAGE and SHARED_MEMORY.

# One image and the same GPUs build and serve, because a plan loads only in the TensorRT that built it.
x-gpu: &gpu
  build:
    context: .
    target: ${IMAGE:-pip}
  # The empty name stands for a command that names no profile.
  profiles: ["", gpu, bench]
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

x-cpu: &cpu
  build:
    context: .
    target: pip
    args:
      EXTRA: cpu
  profiles: [cpu]

x-cache: &cache cache:/root/.cache

x-weights: &weights
  type: bind
  source: ${WEIGHTS:-/dev/null}
  target: /weights
  read_only: true
  bind:
    create_host_path: false

x-builder: &builder
  environment: [HF_ENDPOINT, HF_TOKEN]

x-server: &server
  command: serve --repository /models --host 0.0.0.0 ${SHARED_MEMORY:+--shared-memory}
  # Triton passes tensors to its Python backend through shared memory, and Docker's default is too small.
  shm_size: 2gb
  restart: on-failure
  stop_grace_period: 30s
  # Triton has no authentication, so only this machine may reach it.
  ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
  healthcheck:
    # Not urllib, which would go through a proxy if the container has one.
    test:
      - CMD
      - python
      - -c
      - |
        import http.client, sys
        server = http.client.HTTPConnection("127.0.0.1", 8000)
        server.request("GET", "/v2/health/ready")
        sys.exit(server.getresponse().status != 200)
    interval: 10s
    start_period: 15m

x-built: &built
  condition: service_completed_successfully
  restart: true

services:
  builder:
    <<: [*gpu, *builder]
    command: build "${PRESET:-sift}" --repository /models --backend "${BACKEND:-python}" ${WEIGHTS:+--weights /weights}
    volumes: ["models:/models", *cache, *weights]

  triton:
    <<: [*gpu, *server]
    volumes: ["models:/models", *cache]
    depends_on:
      builder: *built
    ipc: shareable

  bench:
    build:
      context: .
      target: bench
    profiles: [bench]
    command: bench --url triton:8001 --model "${PRESET:-sift}" --input both
    # So that perf_analyzer can pass tensors through the server's shared memory, if SHARED_MEMORY is set.
    ipc: service:triton
    depends_on:
      triton:
        condition: service_healthy

  cpu-builder:
    <<: [*cpu, *builder]
    command: build "${PRESET:-sift}" --repository /models --engine onnxruntime ${WEIGHTS:+--weights /weights}
    volumes: ["cpu-models:/models", *cache, *weights]

  cpu-triton:
    <<: [*cpu, *server]
    volumes: ["cpu-models:/models", *cache]
    depends_on:
      cpu-builder: *built

volumes:
  models:
  cpu-models:
  # Weights from the hub, and compiled kernels.
  cache:
