{{- /* A token is made once: later renderings find it in the cluster. */}}
{{- if not .Values.existingTenantsSecret }}
{{- $namespace := .Release.Namespace }}
{{- $earlier := lookup "v1" "Secret" $namespace "gpumemd-credentials" | dig "data" dict }}
{{- $tenants := list }}
{{- $files := dict }}
{{- $names := dict }}
{{- $secrets := list "gpumemd-authority" "gpumemd-certificate" "gpumemd-credentials" }}
{{- range .Values.tenants }}
  {{- if hasKey $names .name }}
    {{- fail (printf "tenants: %q is listed twice" .name) }}
  {{- end }}
  {{- $_ := set $names .name true }}
  {{- if gt (len .name) 256 }}
    {{- fail (printf "tenants: the name %q has more than 256 bytes" .name) }}
  {{- end }}
  {{- $tenant := omit . "tokenSecret" }}
  {{- $credentials := .credentials | default list }}

  {{- with .tokenSecret }}
    {{- if has . $secrets }}
      {{- fail (printf "tenants: the tokenSecret %q already has another use" .) }}
    {{- end }}
    {{- $secrets = append $secrets . }}
    {{- $token := lookup "v1" "Secret" $namespace . | dig "data" "token" "" | b64dec | default (randAlphaNum 43) }}
    {{- $credentials = append $credentials (dict "token_sha256" (trim $token | sha256sum)) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote . }}
  namespace: {{ quote $namespace }}
  labels: {{- include "gpumemd.labels" $ | nindent 4 }}
data:
  token: {{ b64enc $token | quote }}
  {{- end }}

  {{- /* Only daemons get this token. Its key is a hash, as a tenant's name may be any text. */}}
  {{- if and $.Values.peers.enabled (not .peer_token_file) }}
    {{- $key := printf "peer-%s.token" (sha256sum .name | trunc 32) }}
    {{- $token := get $earlier $key | b64dec | default (randAlphaNum 43) }}
    {{- $_ := set $files $key $token }}
    {{- $_ := set $tenant "peer_token_file" (print "/etc/gpumemd/tenants/" $key) }}
    {{- $credentials = append $credentials (dict "token_sha256" (sha256sum $token) "role" "read-only") }}
  {{- end }}
  {{- $tenants = append $tenants (set $tenant "credentials" $credentials) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: gpumemd-credentials
  namespace: {{ quote $namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
data:
  {{- range $key, $text := set $files "tenants.json" (dict "tenants" $tenants | toPrettyJson) }}
  {{ $key }}: {{ b64enc $text | quote }}
  {{- end }}
{{- end }}
