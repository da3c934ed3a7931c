# yaml-language-server: $schema=pipeline.schema.json
#
# Every entity of a subgraph into OpenSearch, one index each. For Elasticsearch, write
# `type: elasticsearch`. See docs/opensearch.md.
#
#   export OPENSEARCH=https://USER:PASSWORD@localhost:9200
sources:
  everything:
    type: subgraph_entity
    name: "*"
    subgraphs:
      - name: demo
sinks:
  search:
    type: opensearch
    from: everything
    secret_name: OPENSEARCH
    index: "demo_{entity}"
