# SGLang beside the daemon of ../helm/gpumemd. Put in your image and your model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
  namespace: gpumemd
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: sglang}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sglang}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      runtimeClassName: nvidia
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        fsGroup: 10001 # That of the socket.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: sglang
          image: gpumemd-sglang:0.1.0
          command: [python3, -m, sglang.launch_server]
          args: [--model-path=/models/Qwen3-8B, --load-format=gpumemd, --host=0.0.0.0]
          env:
            - {name: GPUMEMD_TOKEN_FILE, value: /etc/worker/token}
          readinessProbe:
            httpGet: {path: /health, port: 30000}
            periodSeconds: 2
            timeoutSeconds: 20
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/gpumemd, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: token, mountPath: /etc/worker, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: socket, persistentVolumeClaim: {claimName: socket}}
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: token, secret: {secretName: worker-token, defaultMode: 0440}}
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: sglang
  namespace: gpumemd
spec:
  selector: {app.kubernetes.io/name: sglang}
  ports:
    - {port: 30000}
