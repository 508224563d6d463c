# Alert rules for Prometheus. Name this file under `rule_files`. docs/guides/monitoring.md explains the metrics.
groups:
  - name: fleet-harness
    rules:
      - alert: HarnessJobFailed
        expr: increase(harness_failures_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} had a failure: {{ $labels.code }}"
      - alert: HarnessJobKeepsRestarting
        expr: increase(harness_restarts_total[1h]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has restarted three times in an hour"
      - alert: HarnessJobDoesNotRecover
        expr: harness_state{state="recovering"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has waited five minutes for a node or the network"
      - alert: HarnessJobMakesNoSteps
        expr: time() - harness_last_step_timestamp_seconds > 1800
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has made no step for half an hour"
      - alert: HarnessCheckpointIsOld
        expr: time() - harness_last_checkpoint_timestamp_seconds > 3600
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} would lose over an hour of work in a failure"
      - alert: HarnessNodeIsSlow
        expr: harness_node_slow == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} holds {{ $labels.instance }} back"
      - alert: HarnessGoodputIsLow
        expr: harness_goodput_ratio < 0.8
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} spends over a fifth of its time on other things than steps"
