{{- $gpu := .Values.gpu.access }}
{{- $hub := .Values.sources.huggingface }}
{{- $s3 := .Values.sources.s3 -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpumemd
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
---
# Nothing here depends on the models, the tenants or the certificate: the daemon watches their files.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpumemd
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpumemd
  # The keeper takes one daemon at a time, so the old pod must end before the new one starts.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpumemd
      {{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9447" }}
      {{- if eq $gpu "nri" }}
      {{- $_ := set $annotations "nvidia.cdi.k8s.io/container.gpumemd" "management.nvidia.com/gpu=all" }}
      {{- end }}
      annotations: {{- mergeOverwrite $annotations .Values.daemon.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "gpumemd.nodeAgent" . | nindent 6 }}
      serviceAccountName: gpumemd
      {{- if eq $gpu "runtimeClass" }}
      runtimeClassName: {{ quote .Values.gpu.runtimeClass }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes the folders for root. Their owner needs no capability to open them to a
        # group.
        - name: folders
          {{- include "gpumemd.image" (list . .Values.image) | nindent 10 }}
          command:
            - sh
            - -c
            - chgrp 10001 /run/gpumemd /var/lib/gpumemd && chmod 775 /run/gpumemd && chmod 770 /var/lib/gpumemd
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            {{- include "gpumemd.confined" . | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /run/gpumemd}
            - {name: state, mountPath: /var/lib/gpumemd}
      containers:
        # It asks for no nvidia.com/gpu, as that would take the GPU away from the workers. NVIDIA's
        # runtime shows it all of the node's, for the image sets NVIDIA_VISIBLE_DEVICES=all.
        - name: gpumemd
          {{- include "gpumemd.image" (list . .Values.image) | nindent 10 }}
          args:
            - --config=/etc/gpumemd/models/models.toml
            - --listen=unix:/run/gpumemd/gpumemd.sock
            - --listen=[$(POD_IP)]:7447
            - --keeper=/run/gpumemd-keeper/keeper.sock
            - --state-dir=/var/lib/gpumemd
            - --health-listen=[$(POD_IP)]:7448
            - --metrics-listen=[$(POD_IP)]:9447
            - --insecure-metrics
            - --tls-cert=/etc/gpumemd/tls/tls.crt
            - --tls-key=/etc/gpumemd/tls/tls.key
            - --peer-ca=/etc/gpumemd/tls/{{ .Values.tls.caKey }}
            - --tenants=/etc/gpumemd/tenants/tenants.json
            {{- if .Values.peers.enabled }}
            - --peers={{ include "gpumemd.peersHost" . }}:7447
            {{- end }}
            {{- range .Values.modelRoots }}
            - {{ include "gpumemd.literal" (print "--model-root=" .) }}
            {{- end }}
            {{- range .Values.daemon.extraArgs }}
            - {{ include "gpumemd.string" . }}
            {{- end }}
          # As variables, these give way to the flags of extraArgs.
          env:
            - {name: GPUMEMD_LOG_FORMAT, value: json}
            - {name: GPUMEMD_BACKEND, value: {{ eq $gpu "none" | ternary "cpu" "cuda" }}}
            {{- if not .Values.modelRoots }}
            - {name: GPUMEMD_MODEL_ROOT, value: ""} # The image has one.
            {{- end }}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- if $hub.tokenSecret }}
            - {name: HF_TOKEN_PATH, value: /etc/gpumemd/huggingface/token}
            {{- end }}
            {{- range $name, $value := dict "HF_ENDPOINT" $hub.endpoint "AWS_REGION" $s3.region "AWS_ENDPOINT_URL_S3" $s3.endpoint }}
            {{- if $value }}
            - {name: {{ $name }}, value: {{ include "gpumemd.literal" $value }}}
            {{- end }}
            {{- end }}
            {{- if $s3.credentialsSecret }}
            {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" "AWS_SESSION_TOKEN" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef:
                  name: {{ quote $s3.credentialsSecret }}
                  key: {{ . }}
                  optional: {{ eq . "AWS_SESSION_TOKEN" }}
            {{- end }}
            {{- end }}
            {{- with .Values.daemon.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7447}
            - {name: health, containerPort: 7448}
            - {name: metrics, containerPort: 9447}
          startupProbe:
            grpc: {port: 7448}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 7448}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 7448}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.daemon.resources }}
          securityContext: {{- include "gpumemd.confined" . | nindent 12 }}
          # Whole folders, as a file that is mounted with subPath is never updated.
          volumeMounts:
            - {name: socket, mountPath: /run/gpumemd}
            - {name: state, mountPath: /var/lib/gpumemd}
            - {name: keeper, mountPath: /run/gpumemd-keeper, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: declared-models, mountPath: /etc/gpumemd/models, readOnly: true}
            - {name: tls, mountPath: /etc/gpumemd/tls, readOnly: true}
            - {name: tenants, mountPath: /etc/gpumemd/tenants, readOnly: true}
            {{- if $hub.tokenSecret }}
            - {name: huggingface, mountPath: /etc/gpumemd/huggingface, readOnly: true}
            {{- end }}
            {{- if ne $gpu "none" }}
            # Without a cache, a driver that must compile the kernels does so once for each GPU.
            - {name: kernels, mountPath: /var/cache/gpumemd}
            {{- end }}
            {{- with .Values.daemon.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: socket
          persistentVolumeClaim: {claimName: socket}
        - name: keeper
          persistentVolumeClaim: {claimName: keeper, readOnly: true}
        - name: state
          persistentVolumeClaim: {claimName: state}
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: declared-models
          configMap: {name: gpumemd-models}
        - name: tls
          secret:
            secretName: {{ .Values.tls.existingSecret | default "gpumemd-certificate" | quote }}
            defaultMode: 0440
        - name: tenants
          secret:
            secretName: {{ .Values.existingTenantsSecret | default "gpumemd-credentials" | quote }}
            defaultMode: 0440
        {{- with $hub.tokenSecret }}
        - name: huggingface
          secret:
            secretName: {{ quote . }}
            items: [{key: token, path: token}]
            defaultMode: 0440
        {{- end }}
        {{- if ne $gpu "none" }}
        - {name: kernels, emptyDir: {}}
        {{- end }}
        {{- with .Values.daemon.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
