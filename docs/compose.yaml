# From the repository's root, with CREWGRAPH_API_KEY, POSTGRES_PASSWORD, CREWGRAPH_MODEL and its key set:
#   docker compose -f docs/compose.yaml up --scale worker=3
# Temporal's development server is for trials. In production, use a cluster of its own or Temporal Cloud.
x-crewgraph: &crewgraph
  build:
    context: ..
    dockerfile_inline: |
      FROM python:3.13-slim
      COPY pyproject.toml README.md /app/
      COPY crewgraph /app/crewgraph
      COPY examples /app/examples
      WORKDIR /app
      RUN pip install '.[server,postgres,temporal]'
  environment:
    CREWGRAPH_STORE: postgresql://postgres:${POSTGRES_PASSWORD:?}@postgres/postgres
    CREWGRAPH_API_KEY: ${CREWGRAPH_API_KEY:?}
    CREWGRAPH_MODEL:
    ANTHROPIC_API_KEY:
    OPENAI_API_KEY:
  depends_on: [postgres, temporal]
  restart: unless-stopped

services:
  postgres:
    image: pgvector/pgvector:pg17
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["journal:/var/lib/postgresql/data"]
  temporal:
    image: temporalio/temporal
    command: server start-dev --headless --ip 0.0.0.0
  server:
    <<: *crewgraph
    command: crewgraph serve examples/orchestrator.py --host 0.0.0.0 --temporal temporal:7233
    ports: ["127.0.0.1:8000:8000"]
  worker:
    <<: *crewgraph
    command: crewgraph worker examples/orchestrator.py --temporal temporal:7233

volumes:
  journal:
