# graph-node, its Postgres, graphtap, and a second Postgres as the sink.
#
#   export ETHEREUM_RPC=mainnet:https://your-provider SOURCE_PASSWORD=... SINK_PASSWORD=...
#   docker compose -f docker/compose.yaml up
#
# Then deploy a subgraph named `example` through localhost:8020, or name yours in pipeline.yaml.
# Until it exists, graphtap says so and is restarted. The passwords go into URLs, so keep them to
# letters and digits.
name: graphtap

x-postgres: &postgres
  image: postgres:17
  restart: unless-stopped
  healthcheck:
    test: [CMD, pg_isready, --host, 127.0.0.1]
    interval: 2s
    retries: 30

services:
  source:
    <<: *postgres
    command:
      - postgres
      - -cshared_preload_libraries=pg_stat_statements
      - -cwal_level=logical
      # Bounds the WAL that a stopped pipeline retains. Past it, graphtap reloads when it returns.
      - -cmax_slot_wal_keep_size=20GB
    environment:
      POSTGRES_USER: graph-node
      POSTGRES_PASSWORD: ${SOURCE_PASSWORD:?set SOURCE_PASSWORD}
      POSTGRES_INITDB_ARGS: -E UTF8 --locale=C
    volumes:
      - source:/var/lib/postgresql/data

  ipfs:
    image: ipfs/kubo:v0.17.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:5001:5001
    volumes:
      - ipfs:/data/ipfs

  graph-node:
    image: graphprotocol/graph-node:v0.45.0
    restart: unless-stopped
    depends_on:
      source: {condition: service_healthy}
      ipfs: {condition: service_started}
    environment:
      postgres_host: source
      postgres_user: graph-node
      postgres_pass: ${SOURCE_PASSWORD:?set SOURCE_PASSWORD}
      postgres_db: graph-node
      ipfs: ipfs:5001
      ethereum: ${ETHEREUM_RPC:?set ETHEREUM_RPC to a network and its URL}
    ports:
      - 127.0.0.1:8000:8000 # GraphQL
      - 127.0.0.1:8020:8020 # admin API

  sink:
    <<: *postgres
    environment:
      POSTGRES_USER: sink
      POSTGRES_PASSWORD: ${SINK_PASSWORD:?set SINK_PASSWORD}
    ports:
      - 127.0.0.1:5433:5432
    volumes:
      - sink:/var/lib/postgresql/data

  graphtap:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [run, /etc/graphtap/pipeline.yaml, --listen, "0.0.0.0:9187"]
    restart: unless-stopped
    depends_on:
      graph-node: {condition: service_started}
      sink: {condition: service_healthy}
    environment:
      GRAPHTAP_SOURCE: postgresql://graph-node:${SOURCE_PASSWORD}@source/graph-node
      POSTGRES_SINK: postgresql://sink:${SINK_PASSWORD}@sink/sink
    ports:
      - 127.0.0.1:9187:9187 # /metrics, /healthz, /readyz
    volumes:
      - ./pipeline.yaml:/etc/graphtap/pipeline.yaml:ro
      - state:/var/lib/graphtap # Of joins and aggregates.
    cap_drop: [ALL]

volumes:
  source:
  ipfs:
  sink:
  state:
