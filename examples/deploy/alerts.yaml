# Prometheus rules. Each works on a daemon's own page (metrics_listen), and on that of vLLM or SGLang.
# None of these faults fails a request: engines compute what they cannot load.
groups:
  - name: ucm
    rules:
      - alert: UcmDaemonAway
        expr: '{__name__=~"(vllm|sglang):ucm_daemon_up"} == 0'
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The engine at {{ $labels.instance }} serves without its daemon.
          description: The engine's log names the address and the cause, and so does `ucm doctor --connect ADDRESS`.

      - alert: UcmDaemonDown
        expr: up == 0 and on (job, instance) last_over_time(ucm_connections[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon at {{ $labels.instance }} does not answer.
          description: Read its log, and start it again. Engines join it by themselves.

      - alert: UcmDaemonRestarts
        expr: resets({__name__=~"(vllm:|sglang:)?ucm_lookup_blocks_total"}[30m]) >= 2
        labels: {severity: warning}
        annotations:
          summary: The daemon of {{ $labels.instance }} restarted {{ $value }} times in half an hour.
          description: Each restart empties its host tier. Read its log, and check host_size against the memory's limit.

      - alert: UcmHitRateFell
        # Under one block a second, there is too little traffic to tell.
        expr: |
          sum by (instance) (rate({__name__=~"(vllm:|sglang:)?ucm_hit_blocks_total"}[15m]))
            / sum by (instance) (rate({__name__=~"(vllm:|sglang:)?ucm_lookup_blocks_total"}[15m]) > 1)
          < 0.5 * sum by (instance) (rate({__name__=~"(vllm:|sglang:)?ucm_hit_blocks_total"}[6h]))
            / sum by (instance) (rate({__name__=~"(vllm:|sglang:)?ucm_lookup_blocks_total"}[6h]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The hit rate at {{ $labels.instance }} is under half of that of the last six hours.
          description: See the missed tokens by cause, and give a prompt that should hit to `ucm explain`.

      - alert: UcmDamagedBlocks
        expr: increase({__name__=~"(vllm:|sglang:)?ucm_checksum_failures_total"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The store of {{ $labels.instance }} has found damaged blocks.
          description: They were dropped. Check the drive's health, and run `ucm check --connect ADDRESS`.

      - alert: UcmDiskWritesFail
        expr: increase({__name__=~"(vllm:|sglang:)?ucm_disk_write_errors_total"}[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The store of {{ $labels.instance }} cannot write to its disk.
          description: The drive is full or failing. Free space on it, or lower disk_size with `ucm configure`.

      - alert: UcmRemoteFails
        expr: |
          increase({__name__=~"(vllm:|sglang:)?ucm_misses_total", cause="remote_error"}[5m]) > 0
          or on (instance) increase({__name__=~"(vllm:|sglang:)?ucm_remote_dropped_blocks_total"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A remote tier of {{ $labels.instance }} fails, or does not keep up.
          description: Other hosts miss what this one saves. `ucm doctor --remote URL` tries the remote.

      - alert: UcmSavesDropped
        expr: rate({__name__=~"(vllm:|sglang:)?ucm_dropped_saves_total"}[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Saves at {{ $labels.instance }} find no room.
          description: Pins fill the host tier, or the disk is slower than the saves. Raise host_size, or add a drive.

      - alert: UcmReleasesDiffer
        expr: '{__name__=~"(vllm:|sglang:)?ucm_release_mismatch"} == 1'
        for: 6h
        labels: {severity: info}
        annotations:
          summary: At {{ $labels.instance }}, the daemon and a client are of different releases of UCM.
          description: Both logs name the releases. Upgrade the older one.
