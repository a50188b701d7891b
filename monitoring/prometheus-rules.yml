# Example rules. They assume that each scrape target inside a VM has a `vm` label with the VM's name in libvirt, and
# that no two hosts use the same name. docs/reference/metrics.md shows the scrape configuration.
groups:
  - name: seamless
    rules:
      # Use this in place of a plain `up == 0`. The range covers the time from a wake to the next scrape.
      - alert: TargetDown
        expr: up == 0 unless on (vm) max_over_time(seamless_vm_parked[5m]) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer, and is not in a parked VM"

      - alert: SeamlessVmDidNotComeBack
        expr: seamless_vm_failed == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.vm }} did not come back from its park; see `seamless why {{ $labels.vm }}`"

      # increase() alone would miss a failure that comes before the VM's first scrape.
      - alert: SeamlessOperationFailed
        expr: >-
          increase(seamless_failures_total[15m]) > 0
          or (seamless_failures_total > 0 unless last_over_time(seamless_failures_total[1h] offset 15m))
        labels:
          severity: warning
        annotations:
          summary: "A {{ $labels.operation }} of {{ $labels.vm }} failed; see `seamless events {{ $labels.vm }}`"

      - alert: SeamlessWakesAreSlow
        expr: histogram_quantile(0.9, sum by (instance, le) (rate(seamless_wake_seconds_bucket[30m]))) > 2.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "One wake in ten on {{ $labels.instance }} takes over 2.5 s; check its swap device"

      - alert: SeamlessVmFlaps
        expr: sum by (instance, vm) (increase(seamless_wakes_total[1h])) > 20
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.vm }} woke over 20 times in an hour; see `seamless why {{ $labels.vm }}`"
