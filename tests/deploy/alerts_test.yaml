# For `promtool test rules`. Each instance is named for its state, and an hour is 60 samples.
rule_files: [../../deploy/helm/gpumemd/files/alerts.yaml]
tests:
  - name: a healthy daemon, short faults and other jobs raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="gpumemd", instance="restarted"}', values: 1x10 0 0 1x47}
      - {series: 'up{job="other", instance="down"}', values: 0x60}
      - {series: 'gpumemd_healthy{instance="well"}', values: 1x60}
      - {series: 'gpumemd_keeper_attached{instance="new-keeper"}', values: 1x10 0 0 1x47}
      - {series: 'gpumemd_unkept_bundles{instance="new-keeper"}', values: 0x10 3 3 0x47}
      - {series: 'gpumemd_unkept_bundles{instance="keeper-none"}', values: 3x60}
      - {series: 'gpumemd_stranded_bundles{instance="well"}', values: 0x60}
      - {series: 'gpumemd_failing_models{instance="recovered"}', values: 1x5 0x54}
      - {series: 'gpumemd_source_retries_total{instance="one-burst"}', values: 0x10 500x49}
      - {series: 'gpumemd_reload_successful{instance="well", files="models"}', values: 1x60}
      - {series: 'gpumemd_certificate_expiry_timestamp_seconds{instance="well"}', values: 700000x60}
      - {series: 'gpumemd_call_errors_total{instance="once", reason="OUT_OF_MEMORY"}', values: 0x10 1x49}
      - {series: 'gpumemd_call_errors_total{instance="polled", reason="UNKNOWN_BUNDLE"}', values: 0+9x60}
      - {series: 'gpumemd_tenant_disk_bytes{instance="roomy", tenant="t"}', values: 89x60}
      - {series: 'gpumemd_tenant_disk_limit_bytes{instance="roomy", tenant="t"}', values: 100x60}
      - {series: 'gpumemd_tenant_disk_bytes{instance="no-folder", tenant="t"}', values: 0x60}
      - {series: 'gpumemd_tenant_disk_limit_bytes{instance="no-folder", tenant="t"}', values: 0x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: each lasting fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="gpumemd", instance="down"}', values: 0x60}
      - {series: 'up{job="pods", app_kubernetes_io_name="gpumemd", instance="annotated"}', values: 0x60}
      - {series: 'gpumemd_healthy{instance="lost-gpu"}', values: 0x60}
      - {series: 'gpumemd_keeper_attached{instance="away"}', values: 0x60}
      - {series: 'gpumemd_keeper_attached{instance="unkept"}', values: 1x60}
      - {series: 'gpumemd_unkept_bundles{instance="unkept"}', values: 2x60}
      - {series: 'gpumemd_stranded_bundles{instance="stranded"}', values: 1x60}
      - {series: 'gpumemd_failing_models{instance="failing"}', values: 2x60}
      - {series: 'gpumemd_source_retries_total{instance="retrying"}', values: 0+12x60}
      - {series: 'gpumemd_reload_successful{instance="bad-file", files="models"}', values: 0x60}
      - {series: 'gpumemd_certificate_expiry_timestamp_seconds{instance="expiring"}', values: 500000x60}
      - {series: 'gpumemd_call_errors_total{instance="full", reason="OUT_OF_MEMORY"}', values: 0+1x60}
      - {series: 'gpumemd_tenant_disk_bytes{instance="full-disk", tenant="t"}', values: 91x60}
      - {series: 'gpumemd_tenant_disk_limit_bytes{instance="full-disk", tenant="t"}', values: 100x60}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GpumemdDown", instance="down"}', value: 1}
          - {labels: '{alertname="GpumemdDown", instance="annotated"}', value: 1}
          - {labels: '{alertname="GpumemdDown", instance="lost-gpu"}', value: 1}
          - {labels: '{alertname="GpumemdRestartUnsafe", instance="away"}', value: 1}
          - {labels: '{alertname="GpumemdRestartUnsafe", instance="unkept"}', value: 1}
          - {labels: '{alertname="GpumemdBundlesStranded", instance="stranded"}', value: 1}
          - {labels: '{alertname="GpumemdModelsFailing", instance="failing"}', value: 1}
          - {labels: '{alertname="GpumemdSourcesUnreliable", instance="retrying"}', value: 1}
          - {labels: '{alertname="GpumemdReloadFailed", instance="bad-file"}', value: 1}
          - {labels: '{alertname="GpumemdCertificateExpiring", instance="expiring"}', value: 1}
          - {labels: '{alertname="GpumemdOutOfMemory", instance="full"}', value: 1}
          - {labels: '{alertname="GpumemdDiskQuotaNearlyUsed", instance="full-disk"}', value: 1}
    alert_rule_test:
      - alertname: GpumemdModelsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: failing}
            exp_annotations:
              summary: On failing, 2 declared or followed models do not load. Its log says why.
