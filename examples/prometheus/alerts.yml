groups:
  - name: benchfleet
    rules:
      - alert: BenchfleetNoActiveController
        expr: absent(benchfleet_controller_active == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No controller is active, so no job starts. Run `benchfleet doctor`.

      - alert: BenchfleetControllerFlapping
        expr: sum(increase(benchfleet_controller_terms_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Controllers keep losing the broker or the lease. Read their logs.

      - alert: BenchfleetNodeDown
        expr: max by (node, state) (benchfleet_node_state{state=~"lost|unhealthy"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is {{ $labels.state }}. `benchfleet nodes` says why."

      - alert: BenchfleetGpuQuarantined
        expr: max by (node, gpu) (benchfleet_gpu_quarantined) == 1
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is quarantined. `benchfleet nodes` says why."

      - alert: BenchfleetGpuHot
        expr: max by (node, gpu) (benchfleet_gpu_temperature_celsius) > 88
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is at {{ $value }} °C, which may skew its results."

      - alert: BenchfleetQueueStuck
        expr: max(benchfleet_oldest_queued_seconds) > 3600 and max(benchfleet_jobs{state="running"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Jobs have waited for over an hour, and nothing runs. `benchfleet why JOB` says what they wait for.

      - alert: BenchfleetHostFaults
        expr: >-
          sum by (category) (increase(benchfleet_attempts_total{category=~"gpu_hardware|driver|disk_full|node_lost"}[1h])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Attempts keep ending in {{ $labels.category }}, which is the hosts' fault."
