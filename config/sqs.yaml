# yaml-language-server: $schema=pipeline.schema.json
#
# Sends each change of an account to a FIFO queue, which must exist. See docs/sqs.md.
#
#   export SQS_SINK=sqs://KEY:SECRET@us-east-1
sources:
  accounts:
    type: subgraph_entity
    name: Account
    subgraphs:
      - name: demo
sinks:
  queue:
    type: sqs
    from: accounts
    queue_url: https://sqs.us-east-1.amazonaws.com/123456789012/accounts.fifo
    secret_name: SQS_SINK
