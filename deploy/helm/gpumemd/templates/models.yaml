{{- $tenants := list }}
{{- if not .Values.existingTenantsSecret }}
{{- range .Values.tenants }}{{ $tenants = append $tenants .name }}{{ end }}
{{- end }}
{{- $declared := dict -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpumemd-models
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
data:
  models.toml: |
    # From `models` in the chart's values.
    {{- range $model := .Values.models }}
    {{- if and (not .tenant) (ne (len $tenants) 1) }}
      {{- fail (printf "models: %q needs a tenant, unless `tenants` is in use and has only one" .name) }}
    {{- end }}
    {{- $tenant := .tenant | default (first $tenants) }}
    {{- if and $tenants (not (has $tenant $tenants)) }}
      {{- fail (printf "models: %q is for the tenant %q, which is not in `tenants`" .name $tenant) }}
    {{- end }}
    {{- $key := toJson (list $tenant .name) }}
    {{- if hasKey $declared $key }}
      {{- fail (printf "models: %q is declared twice" .name) }}
    {{- end }}
    {{- $_ := set $declared $key true }}
    {{- if gt (len .name) 1024 }}
      {{- fail (printf "models: the name %q has more than 1024 bytes" .name) }}
    {{- end }}
    {{- if and .follow (not (hasPrefix "gpumemd://" .source)) }}
      {{- fail (printf "models: %q can follow only a gpumemd:// source" .name) }}
    {{- end }}

    [[model]]
    tenant = {{ include "gpumemd.string" $tenant }}
    {{- range $key := list "name" "source" "device" "load" }}
    {{- with get $model $key }}
    {{ $key }} = {{ include "gpumemd.string" . }}
    {{- end }}
    {{- end }}
    {{- if .follow }}
    follow = true
    {{- end }}
    {{- end }}
