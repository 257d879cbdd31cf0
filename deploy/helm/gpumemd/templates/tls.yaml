{{- $tls := .Values.tls }}
{{- $namespace := .Release.Namespace }}
{{- $names := concat (list (printf "gpumemd.%s.svc" $namespace) (include "gpumemd.peersHost" .)) $tls.extraNames }}
{{- if $tls.existingSecret }}
  {{- if or $tls.issuerRef $tls.extraNames }}
    {{- fail "tls: existingSecret goes with neither issuerRef nor extraNames" }}
  {{- end }}
  {{- /* Daemons would not start. A Secret that does not exist yet only makes them wait. */}}
  {{- with lookup "v1" "Secret" $namespace $tls.existingSecret }}
    {{- if not (dig "data" $tls.caKey "" .) }}
      {{- fail (printf "tls: the Secret %q has no %s; for a self-signed certificate, set caKey to tls.crt" $tls.existingSecret $tls.caKey) }}
    {{- end }}
  {{- end }}
{{- else if ne $tls.caKey "ca.crt" }}
  {{- fail "tls: another caKey needs an existingSecret" }}
{{- else if $tls.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: gpumemd
  namespace: {{ quote $namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
spec:
  secretName: gpumemd-certificate
  issuerRef: {{ toJson $tls.issuerRef }}
  commonName: gpumemd
  dnsNames: {{ toJson $names }}
  privateKey: {algorithm: ECDSA, size: 256}
  # A daemon also shows it to its peers.
  usages: [digital signature, server auth, client auth]
{{- else }}
  {{- /* Both are made once. The certificate is made again if its names or its authority change. */}}
  {{- $authority := dict }}
  {{- with (lookup "v1" "Secret" $namespace "gpumemd-authority").data }}
    {{- $authority = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
  {{- else }}
    {{- $authority = genCA "gpumemd authority" 3650 }}
  {{- end }}
  {{- $earlier := lookup "v1" "Secret" $namespace "gpumemd-certificate" }}
  {{- $data := $earlier.data | default dict }}
  {{- if or
        (ne (get $data "ca.crt") (b64enc $authority.Cert))
        (ne (dig "metadata" "annotations" "gpumemd/names" "" $earlier) (join "," $names)) }}
    {{- $new := genSignedCert "gpumemd" nil $names 3650 $authority }}
    {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $new.Cert) "tls.key" (b64enc $new.Key) }}
  {{- end }}
# No pod mounts this.
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: gpumemd-authority
  namespace: {{ quote $namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
data:
  tls.crt: {{ b64enc $authority.Cert }}
  tls.key: {{ b64enc $authority.Key }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: gpumemd-certificate
  namespace: {{ quote $namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
  annotations:
    gpumemd/names: {{ join "," $names | quote }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
