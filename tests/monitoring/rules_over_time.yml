# For `promtool test rules`.
rule_files: [../../monitoring/prometheus-rules.yml]
evaluation_interval: 1m
tests:
  - name: a silent target is excused while its VM is parked, and for a while after the wake
    interval: 1m
    input_series:
      - {series: 'up{instance="guest:9100", vm="a"}', values: 0x40}
      - {series: 'up{instance="other:9100"}', values: 0x40}
      - {series: 'seamless_vm_parked{instance="host:9477", vm="a"}', values: 1x20 0x20}
    alert_rule_test:
      - eval_time: 27m
        alertname: TargetDown
        exp_alerts:
          - &other
            exp_labels: {severity: critical, instance: "other:9100"}
            exp_annotations: {summary: "other:9100 does not answer, and is not in a parked VM"}
      - eval_time: 35m
        alertname: TargetDown
        exp_alerts:
          - *other
          - exp_labels: {severity: critical, instance: "guest:9100", vm: a}
            exp_annotations: {summary: "guest:9100 does not answer, and is not in a parked VM"}

  - name: a failure before the first scrape is reported, and not for ever
    interval: 1m
    input_series:
      - {series: 'seamless_failures_total{vm="a", operation="park"}', values: 1x30}
      - {series: 'seamless_failures_total{vm="a", operation="wake"}', values: 0x30}
    alert_rule_test:
      - eval_time: 5m
        alertname: SeamlessOperationFailed
        exp_alerts:
          - exp_labels: {severity: warning, vm: a, operation: park}
            exp_annotations: {summary: "A park of a failed; see `seamless events a`"}
      - {eval_time: 20m, alertname: SeamlessOperationFailed, exp_alerts: []}

  - name: slow wakes are reported for their own host
    interval: 1m
    input_series:
      - {series: 'seamless_wake_seconds_bucket{instance="slow", le="2.5"}', values: 0+1x30}
      - {series: 'seamless_wake_seconds_bucket{instance="slow", le="5.0"}', values: 0+2x30}
      - {series: 'seamless_wake_seconds_bucket{instance="slow", le="+Inf"}', values: 0+2x30}
      - {series: 'seamless_wake_seconds_bucket{instance="fast", le="2.5"}', values: 0+19x30}
      - {series: 'seamless_wake_seconds_bucket{instance="fast", le="5.0"}', values: 0+20x30}
      - {series: 'seamless_wake_seconds_bucket{instance="fast", le="+Inf"}', values: 0+20x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: SeamlessWakesAreSlow
        exp_alerts:
          - exp_labels: {severity: warning, instance: slow}
            exp_annotations: {summary: "One wake in ten on slow takes over 2.5 s; check its swap device"}
