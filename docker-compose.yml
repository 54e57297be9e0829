# Temporal on PostgreSQL, its UI at http://localhost:8080, and a worker for examples/refunds.py.
# Nothing here asks for a login, so every port stays on loopback.
#
# From the host:
#   export TEMPORAL_ADDRESS=localhost:7233 BIDE_STORE=postgresql://bide:bide@localhost:5432/bide
name: bide

x-job: &job
  image: temporalio/admin-tools:1.31.0
  entrypoint: [/bin/sh]
  restart: on-failure:5
  volumes:
    - ./deploy:/deploy:ro

x-checks: &checks
  interval: 3s
  timeout: 3s
  retries: 40

services:
  postgres:
    image: postgres:16.10
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: temporal
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./deploy/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      <<: *checks
      # Over TCP, which stays closed until the image has run databases.sql.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=temporal]

  schema:
    <<: *job
    command: [/deploy/schema.sh]
    environment:
      SQL_PASSWORD: temporal
    depends_on:
      postgres: { condition: service_healthy }

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: temporal
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/config/dynamicconfig/bide.yaml
    ports:
      - 127.0.0.1:${TEMPORAL_PORT:-7233}:7233
    volumes:
      - ./deploy/temporal.yaml:/etc/temporal/config/dynamicconfig/bide.yaml:ro
    healthcheck:
      <<: *checks
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
    depends_on:
      schema: { condition: service_completed_successfully }

  namespace:
    <<: *job
    command: [/deploy/namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    depends_on:
      temporal: { condition: service_healthy }

  ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports:
      - 127.0.0.1:${UI_PORT:-8080}:8080
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/healthz"]
    depends_on:
      temporal: { condition: service_healthy }

  worker:
    build:
      context: .
      dockerfile: deploy/Dockerfile
    command: [bide, worker, "examples.refunds:support"]
    restart: unless-stopped
    init: true
    # Docker's 10 s would kill calls that the worker is letting finish. A tool's timeout is 300 s by default.
    stop_grace_period: 330s
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      BIDE_STORE: postgresql://bide:bide@postgres:5432/bide
      # These have no value, so they pass through from your shell.
      ANTHROPIC_API_KEY:
      OPENAI_API_KEY:
    depends_on:
      postgres: { condition: service_healthy }
      namespace: { condition: service_completed_successfully }

volumes:
  postgres:
