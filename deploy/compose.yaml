# From the repository's root: POSTGRES_PASSWORD=… docker compose -f deploy/compose.yaml up
# Readers need a token: docker compose -f deploy/compose.yaml exec ticklane ticklane token create --admin
name: ticklane
services:
  nats:
    image: nats:2
    command: [--jetstream, --store_dir, /data]
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["nats:/data"]
    restart: unless-stopped
  store:
    image: timescale/timescaledb:latest-pg17
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set a password for the database}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["store:/var/lib/postgresql/data"]
    restart: unless-stopped
  ticklane:
    build:
      context: ..
      dockerfile_inline: |
        FROM python:3.14-slim
        COPY . /source
        RUN pip install --no-cache-dir --constraint /source/constraints.txt /source
        ENTRYPOINT ["ticklane"]
    command: [run]
    environment:
      TICKLANE_NATS: nats://nats:4222
      TICKLANE_STORE: postgresql://postgres@store/postgres
      PGPASSWORD: ${POSTGRES_PASSWORD}
      TICKLANE_HTTP: 0.0.0.0:8700
      NUMBA_CACHE_DIR: /var/lib/ticklane/kernels
    ports: ["127.0.0.1:8700:8700"]
    volumes: ["ticklane:/var/lib/ticklane"]
    stop_grace_period: 1m
    restart: unless-stopped
volumes:
  nats:
  store:
  ticklane:
