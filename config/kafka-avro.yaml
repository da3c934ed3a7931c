# yaml-language-server: $schema=pipeline.schema.json
#
# Publishes each entity to a topic in Avro, with its schema in a registry. See docs/kafka.md.
#
#   export KAFKA='kafka://127.0.0.1:9092?schema.registry.url=http://127.0.0.1:8081'
sources:
  everything:
    type: subgraph_entity
    name: "*"
    subgraphs:
      - name: demo
sinks:
  topics:
    type: kafka
    from: everything
    topic: "avro.{entity}"
    data_format: avro
    secret_name: KAFKA
