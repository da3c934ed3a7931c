# yaml-language-server: $schema=pipeline.schema.json
#
# Posts each large transfer to a chat channel, once. See docs/webhook.md.
#
#   export CHAT_URL=https://hooks.slack.com/services/…
sources:
  transfers:
    type: subgraph_entity
    name: Transfer
    subgraphs: [{name: demo}]
    start_at: latest
    confirmations: 3
transforms:
  large:
    primary_key: id
    sql: |
      SELECT id, JSON_OBJECT('text' VALUE `from` || ' sent ' || amount || ' to ' || `to`) AS body
      FROM transfers WHERE amount > 1000000
sinks:
  chat: {type: webhook, from: large, url_secret_name: CHAT_URL, body_column: body, ops: [insert]}
