{{- if .Values.worker.replicas -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.worker.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: worker
    spec:
      {{- include "gpumemd.pod" . | nindent 6 }}
      {{- if eq .Values.gpu.access "runtimeClass" }}
      runtimeClassName: {{ quote .Values.gpu.runtimeClass }}
      {{- end }}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: gpumemd
      securityContext:
        runAsNonRoot: true
        runAsUser: 10002
        runAsGroup: 10001 # That of the socket.
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          {{- include "gpumemd.image" (list . .Values.worker.image) | nindent 10 }}
          env:
            - {name: GPUMEMD_TOKEN_FILE, value: /etc/worker/token}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            {{- if ne .Values.gpu.access "none" }}
            limits: {nvidia.com/gpu: 1}
            {{- end }}
          securityContext: {{- include "gpumemd.confined" . | nindent 12 }}
          volumeMounts:
            # Connecting needs no write access, and without it no worker can replace the socket.
            - {name: socket, mountPath: /run/gpumemd, readOnly: true}
            - {name: token, mountPath: /etc/worker, readOnly: true}
      volumes:
        - name: socket
          persistentVolumeClaim: {claimName: socket}
        - name: token
          secret: {secretName: {{ quote .Values.worker.tokenSecret }}, defaultMode: 0440}
{{- end }}
