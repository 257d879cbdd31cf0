# For pods without the socket. Each daemon has its own memory, so this leads only to their node's.
apiVersion: v1
kind: Service
metadata:
  name: gpumemd
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
spec:
  selector:
    app.kubernetes.io/name: gpumemd
  internalTrafficPolicy: Local
  ports:
    - {name: grpc, port: 7447, targetPort: grpc}
{{- if .Values.peers.enabled }}
---
# Its name resolves to all daemons. They begin to load before their first probe, and must find each
# other by then, or each would read the source.
apiVersion: v1
kind: Service
metadata:
  name: gpumemd-peers
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
spec:
  selector:
    app.kubernetes.io/name: gpumemd
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 7447, targetPort: grpc}
{{- end }}
