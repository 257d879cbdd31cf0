apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpumemd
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
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9447"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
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
          image: gpumemd
          command:
            - sh
            - -c
            - chgrp 10001 /run/gpumemd /var/lib/gpumemd && chmod 775 /run/gpumemd && chmod 770 /var/lib/gpumemd
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/gpumemd}
            - {name: state, mountPath: /var/lib/gpumemd}
      containers:
        - name: gpumemd
          image: gpumemd
          args:
            - --listen=unix:/run/gpumemd/gpumemd.sock
            - --listen=[$(POD_IP)]:7447
            - --keeper=/run/gpumemd-keeper/keeper.sock
            - --state-dir=/var/lib/gpumemd
            - --health-listen=[$(POD_IP)]:7448
            - --metrics-listen=[$(POD_IP)]:9447
            - --insecure-metrics
            - --tls-cert=/etc/gpumemd/tls/tls.crt
            - --tls-key=/etc/gpumemd/tls/tls.key
            - --tenants=/etc/gpumemd/tenants/tenants.json
            - --log-format=json
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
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
          resources:
            requests: {cpu: 500m, memory: 4Gi}
            # The daemon reads this, and gives clients three quarters of it as host memory.
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Whole folders, as a secret mounted with subPath is never updated.
          volumeMounts:
            - {name: socket, mountPath: /run/gpumemd}
            - {name: state, mountPath: /var/lib/gpumemd}
            - {name: keeper, mountPath: /run/gpumemd-keeper, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tls, mountPath: /etc/gpumemd/tls, readOnly: true}
            - {name: tenants, mountPath: /etc/gpumemd/tenants, readOnly: true}
      volumes:
        - name: socket
          persistentVolumeClaim: {claimName: socket}
        - name: keeper
          persistentVolumeClaim: {claimName: keeper, readOnly: true}
        - name: state
          persistentVolumeClaim: {claimName: state}
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: tls
          secret: {secretName: gpumemd-tls, defaultMode: 0440}
        - name: tenants
          secret: {secretName: gpumemd-tenants, defaultMode: 0440}
---
# For pods without the socket. Each daemon has its own memory, so this leads only to their node's.
apiVersion: v1
kind: Service
metadata:
  name: gpumemd
spec:
  selector:
    app.kubernetes.io/name: gpumemd
  internalTrafficPolicy: Local
  ports:
    - {name: grpc, port: 7447, targetPort: grpc}
