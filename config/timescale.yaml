# yaml-language-server: $schema=pipeline.schema.json
#
# A timeseries into a TimescaleDB hypertable, beside a plain table. See docs/postgres.md.
#
#   export SINK=postgresql://USER:PASSWORD@localhost:5432/demo
sources:
  ticks:
    type: subgraph_entity
    name: tick
    subgraphs:
      - name: demo
  pools:
    type: subgraph_entity
    name: pool
    subgraphs:
      - name: demo
sinks:
  prices:
    type: timescalehypertable
    from: ticks
    secret_name: SINK
    schema: public
    table: tick
    timestamp_column: timestamp
    primary_key: id
  markets:
    type: postgres
    from: pools
    secret_name: SINK
    schema: public
    table: pool
