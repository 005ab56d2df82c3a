# vLLM with nanprobe, and its incidents on a volume that outlives the container.
#   MODEL=org/name docker compose -f configs/compose.yaml up --build
#   docker compose -f configs/compose.yaml exec vllm nanprobe status
services:
  vllm:
    build:
      context: ..
      dockerfile_inline: |
        FROM vllm/vllm-openai:v0.35.0
        COPY pyproject.toml README.md LICENSE /src/
        COPY nanprobe /src/nanprobe
        RUN pip install /src
    command: ["${MODEL:?Set MODEL to the model to serve}"]
    environment:
      NANPROBE: "1"
      NANPROBE_DIR: /var/lib/nanprobe
    volumes:
      - incidents:/var/lib/nanprobe
    ports:
      - "127.0.0.1:8000:8000"
    ipc: host
    stop_grace_period: 30s  # a pending incident is written before the engine stops
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

volumes:
  incidents:
