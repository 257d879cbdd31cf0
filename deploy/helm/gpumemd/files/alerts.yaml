# Prometheus' alert rules. Outside Kubernetes, list this under rule_files and name the job gpumemd.
groups:
  - name: gpumemd
    rules:
      - alert: GpumemdDown
        # The second is for pods that are found by their annotations.
        expr: up{job="gpumemd"} == 0 or up{app_kubernetes_io_name="gpumemd"} == 0 or gpumemd_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon of {{ $labels.instance }} is not serving. Its log says why.

      - alert: GpumemdRestartUnsafe
        expr: gpumemd_keeper_attached == 0 or (gpumemd_unkept_bundles > 0 and gpumemd_keeper_attached)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The keeper of {{ $labels.instance }} is away or lacks bundles. Do not restart that daemon.

      - alert: GpumemdBundlesStranded
        expr: gpumemd_stranded_bundles > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No client can open {{ $value }} bundles of {{ $labels.instance }}. `gpumemctl status` says why.

      - alert: GpumemdModelsFailing
        expr: gpumemd_failing_models > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.instance }}, {{ $value }} declared or followed models do not load. Its log says why.

      - alert: GpumemdSourcesUnreliable
        expr: rate(gpumemd_source_retries_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The daemon of {{ $labels.instance }} keeps retrying requests to sources or peers.

      - alert: GpumemdReloadFailed
        expr: gpumemd_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The new {{ $labels.files }} of {{ $labels.instance }} are bad. The old ones serve, but a restart would fail.

      - alert: GpumemdCertificateExpiring
        expr: gpumemd_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ $labels.instance }} has less than a week left.

      # A full device is no fault: idle bundles stay until their room is needed.
      - alert: GpumemdOutOfMemory
        expr: sum without (method) (rate(gpumemd_call_errors_total{reason="OUT_OF_MEMORY"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.instance }} keep failing for lack of memory.

      - alert: GpumemdDiskQuotaNearlyUsed
        expr: gpumemd_tenant_disk_bytes / (gpumemd_tenant_disk_limit_bytes > 0) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The tenant {{ $labels.tenant }} has over 90% of its room in the state folder of {{ $labels.instance }}.
