# Joins and aggregates over an exchange's subgraph. docs/queries.md explains them.
name: dex-queries

sources:
  swaps: {type: subgraph_entity, name: swap, subgraphs: [{name: acme/dex}]}
  pools: {type: subgraph_entity, name: pool, subgraphs: [{name: acme/dex}]}
  tokens: {type: subgraph_entity, name: token, subgraphs: [{name: acme/dex}]}

transforms:
  daily_volume:
    primary_key: pool, day
    sql: |
      SELECT pool, FLOOR(TO_TIMESTAMP_LTZ(`timestamp`, 0) TO DAY) AS `day`,
             SUM(amount_usd) AS volume, COUNT(*) AS swaps
      FROM swaps
      GROUP BY pool, FLOOR(TO_TIMESTAMP_LTZ(`timestamp`, 0) TO DAY)

  named_swaps:
    primary_key: id
    sql: |
      SELECT s.id, s.amount_usd, a.symbol AS symbol_0, b.symbol AS symbol_1
      FROM swaps s
      JOIN pools p ON p.id = s.pool
      JOIN tokens a ON a.id = p.token_0
      JOIN tokens b ON b.id = p.token_1

  leaderboard:
    primary_key: place
    sql: |
      SELECT * FROM (
        SELECT sender, SUM(amount_usd) AS volume,
               ROW_NUMBER() OVER (ORDER BY SUM(amount_usd) DESC) AS place
        FROM swaps
        GROUP BY sender
      ) WHERE place <= 100

sinks:
  daily_volume: {type: postgres, from: daily_volume, secret_name: MIRROR, schema: dex, table: daily_volume}
  named_swaps: {type: postgres, from: named_swaps, secret_name: MIRROR, schema: dex, table: named_swaps}
  leaderboard: {type: postgres, from: leaderboard, secret_name: MIRROR, schema: dex, table: leaderboard}
