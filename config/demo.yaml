# The pipeline of scripts/demo: the subgraph in tests/subgraph, mirrored into Postgres.
name: demo

sources:
  accounts:
    type: subgraph_entity
    name: account
    subgraphs:
      - name: demo
  pools:
    type: subgraph_entity
    name: pool
    subgraphs:
      - name: demo

transforms:
  # A key of vid keeps every version of an entity. The default, id, keeps the latest.
  account_versions:
    sql: select * from accounts
    primary_key: vid
  # Kept up to date with each block, and undone by reorgs.
  leaderboard:
    primary_key: place
    sql: |
      select id, balance, row_number() over (order by balance desc) as place
      from accounts
      qualify place <= 3

sinks:
  leaderboard:
    type: postgres
    from: leaderboard
    secret_name: MIRROR
    schema: public
    table: leaderboard
  account:
    type: postgres
    from: accounts
    secret_name: MIRROR
    schema: public
    table: account
  account_history:
    type: postgres
    from: account_versions
    secret_name: MIRROR
    schema: public
    table: account_history
  pool:
    type: postgres
    from: pools
    secret_name: MIRROR
    schema: public
    table: pool
