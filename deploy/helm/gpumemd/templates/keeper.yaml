# Holds each node's bundles while its daemon is replaced.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpumemd-keeper
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gpumemd.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpumemd-keeper
  # A new image must not replace it along with the daemon.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpumemd-keeper
    spec:
      {{- include "gpumemd.nodeAgent" . | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001 # That of the daemon.
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # As for the daemon's folder, but closed to all others.
        - name: socket-folder
          {{- include "gpumemd.image" (list . .Values.image) | nindent 10 }}
          command: [sh, -c, chgrp 10001 /run/gpumemd-keeper && chmod 770 /run/gpumemd-keeper]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            {{- include "gpumemd.confined" . | nindent 12 }}
          volumeMounts:
            - {name: keeper, mountPath: /run/gpumemd-keeper}
      containers:
        - name: keeper
          {{- include "gpumemd.image" (list . .Values.image) | nindent 10 }}
          command: [gpumemd-keeper, --listen=/run/gpumemd-keeper/keeper.sock]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources: {{ toJson .Values.keeper.resources }}
          securityContext: {{- include "gpumemd.confined" . | nindent 12 }}
          volumeMounts:
            - {name: keeper, mountPath: /run/gpumemd-keeper}
      volumes:
        - name: keeper
          persistentVolumeClaim: {claimName: keeper}
