# Holds each node's bundles while its daemon is replaced.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpumemd-keeper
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
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001 # That of the daemon.
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # As for the daemon's folder, but closed to all others.
        - name: socket-folder
          image: gpumemd
          command: [sh, -c, chgrp 10001 /run/gpumemd-keeper && chmod 770 /run/gpumemd-keeper]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keeper, mountPath: /run/gpumemd-keeper}
      containers:
        - name: keeper
          image: gpumemd
          command: [gpumemd-keeper, --listen=/run/gpumemd-keeper/keeper.sock]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          # For names and descriptors. The bundles' memory is not charged to it.
          resources:
            requests: {cpu: 10m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keeper, mountPath: /run/gpumemd-keeper}
      volumes:
        - name: keeper
          persistentVolumeClaim: {claimName: keeper}
