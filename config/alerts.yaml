# Prometheus alert rules for `graphtap run --listen`, scraped as the job `graphtap`.
groups:
  - name: graphtap
    rules:
      - alert: GraphtapDown
        expr: up{job="graphtap"} == 0 or absent(up{job="graphtap"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: graphtap is not running, and its slots retain WAL in graph-node's database
          description: Start it again, or remove its pipelines with `graphtap delete`.

      - alert: GraphtapPipelineNotReady
        expr: graphtap_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The pipeline {{ $labels.pipeline }} is stopped or blocked
          description: "`graphtap status {{ $labels.pipeline }}` and /readyz give the cause."

      - alert: GraphtapSinkFlapping
        expr: increase(graphtap_retries_total[30m]) > 20 and graphtap_sink_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The sink {{ $labels.sink }} of {{ $labels.pipeline }} keeps failing and recovering
          description: The log has each failure.

      - alert: GraphtapLagging
        expr: graphtap_lag_seconds > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The sink {{ $labels.sink }} is {{ $value | humanizeDuration }} behind {{ $labels.subgraph }}
          description: This is graphtap's lag behind the subgraph, not the subgraph's behind the chain.

      - alert: GraphtapRetainingWal
        expr: graphtap_retained_wal_bytes > 5 * 1024 ^ 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} retains {{ $value | humanize1024 }}B of WAL in {{ $labels.shard }}"
          description: Past --max-retained-wal or max_slot_wal_keep_size, a blocked sink loses its place and is reloaded.

      - alert: GraphtapLoadStalled
        expr: changes(graphtap_load_rows[15m]) == 0 and graphtap_load_progress_ratio < 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The load of {{ $labels.subgraph }} into {{ $labels.sink }} makes no progress
          description: "`graphtap status {{ $labels.pipeline }}` says what it waits for."
