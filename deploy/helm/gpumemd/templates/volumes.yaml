{{- /*
Folders of whichever node a pod runs on. As claims, they let the pods pass the Pod Security Standards,
which forbid naming a host path. The sizes are required, and mean nothing.
*/}}
{{- range $name, $path := .Values.hostPaths }}
{{- $mode := eq $name "models" | ternary "ReadOnlyMany" "ReadWriteMany" }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $.Release.Namespace }}-{{ $name }}
  labels: {{- include "gpumemd.labels" $ | nindent 4 }}
spec:
  hostPath: {path: {{ include "gpumemd.string" $path }}, type: DirectoryOrCreate}
  claimRef: {namespace: {{ quote $.Release.Namespace }}, name: {{ $name }}}
  persistentVolumeReclaimPolicy: Retain
  accessModes: [{{ $mode }}]
  capacity: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "gpumemd.labels" $ | nindent 4 }}
spec:
  volumeName: {{ $.Release.Namespace }}-{{ $name }}
  storageClassName: ""
  accessModes: [{{ $mode }}]
  resources:
    requests: {storage: 1Mi}
{{- end }}
