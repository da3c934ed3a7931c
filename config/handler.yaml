# yaml-language-server: $schema=pipeline.schema.json
#
# Has your own endpoint add a label to each account, on its way to Postgres. See docs/handler.md.
#
#   export SINK=postgres://me:secret@localhost/app
sources:
  accounts:
    type: subgraph_entity
    name: Account
    subgraphs:
      - name: demo
transforms:
  labelled:
    type: handler
    from: accounts
    primary_key: id
    url: http://127.0.0.1:3000/label
    payload_columns: [id, balance]
    schema_override:
      label: string
sinks:
  table:
    type: postgres
    from: labelled
    secret_name: SINK
    schema: public
    table: account
