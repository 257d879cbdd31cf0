# The daemon asks for no nvidia.com/gpu, as that would take the GPU away from the workers. NVIDIA's
# runtime shows it all of the node's, for the image sets NVIDIA_VISIBLE_DEVICES=all.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpumemd
  namespace: gpumemd
spec:
  template:
    spec:
      containers:
        - name: gpumemd
          env:
            - {name: GPUMEMD_BACKEND, value: cuda}
          # Without a cache, a driver that must compile the kernels does so once for each GPU.
          volumeMounts:
            - {name: kernels, mountPath: /var/cache/gpumemd}
      volumes:
        - {name: kernels, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  namespace: gpumemd
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          resources:
            limits:
              nvidia.com/gpu: 1
