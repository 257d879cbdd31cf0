apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: worker
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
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
          image: gpumemd-worker
          env:
            - {name: GPUMEMD_TOKEN_FILE, value: /etc/worker/token}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Connecting needs no write access, and without it no worker can replace the socket.
            - {name: socket, mountPath: /run/gpumemd, readOnly: true}
            - {name: token, mountPath: /etc/worker, readOnly: true}
      volumes:
        - name: socket
          persistentVolumeClaim: {claimName: socket}
        - name: token
          secret: {secretName: worker-token, defaultMode: 0440}
