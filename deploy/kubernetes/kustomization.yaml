# For nodes with NVIDIA GPUs. base/ alone runs on any node, on its CPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
patches:
  - path: gpu.yaml
