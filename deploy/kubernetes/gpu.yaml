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
      runtimeClassName: nvidia
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: gpumemd
          env:
            - {name: GPUMEMD_BACKEND, value: cuda}
---
# On the same nodes, with no GPU.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpumemd-keeper
  namespace: gpumemd
spec:
  template:
    spec:
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  namespace: gpumemd
spec:
  template:
    spec:
      runtimeClassName: nvidia
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          resources:
            limits:
              nvidia.com/gpu: 1
