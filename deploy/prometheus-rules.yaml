# These are example alerts on whywait's metrics. List this file under `rule_files`, and name the scrape job `whywait`.
groups:
  - name: whywait
    rules:
      # whywait's own rules cannot report that whywait is down.
      - alert: WhywaitDown
        expr: up{job="whywait"} == 0 or absent(up{job="whywait"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape whywait, so nobody knows what is waiting.

      - alert: WhywaitSourceStale
        expr: whywait_source_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "whywait has no current data from {{ $labels.source }}."

      # The reason is left out, so that the alert goes on when the work's reason changes.
      - alert: WhywaitLongWait
        expr: max by (source, namespace) (whywait_namespace_oldest_wait_seconds{reason!="paused"}) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work in {{ $labels.namespace }} has waited for {{ $value | humanizeDuration }}."

      - alert: WhywaitDeepQueue
        expr: sum by (source, namespace) (whywait_namespace_waiting_copies{reason!="starting"}) > 500
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} copies are waiting in {{ $labels.namespace }}."

      - alert: WhywaitSlowStarts
        expr: >-
          histogram_quantile(0.95, sum by (le, source, namespace) (rate(whywait_namespace_delay_seconds_bucket[1h])))
          > 600
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "More than 1 in 20 starts in {{ $labels.namespace }} took over 10 minutes in the last hour."

      - alert: WhywaitManyFailures
        expr: sum by (source, namespace) (increase(whywait_namespace_failures_total[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: 'About {{ $value | printf "%.0f" }} allocations in {{ $labels.namespace }} failed in 15 minutes.'

      - alert: WhywaitNodesWanted
        expr: sum by (source, pool) (whywait_demand_copies) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The pool {{ $labels.pool }} has been short of nodes for 30 minutes."
