# yaml-language-server: $schema=pipeline.schema.json
#
# Every entity of a subgraph into MySQL or MariaDB, one table each. See docs/mysql.md.
#
#   export MYSQL=mysql://USER:PASSWORD@localhost:3306/demo
sources:
  everything:
    type: subgraph_entity
    name: "*"
    subgraphs:
      - name: demo
sinks:
  app:
    type: mysql
    from: everything
    secret_name: MYSQL
    schema: demo
    table: "{entity}"
    schema_override:
      # A BigInt is text unless it is given a native type.
      amount: decimal(65,0)
