# For GPU nodes with the RuntimeClass `nvidia`, which the GPU Operator makes by default. gpu/ and nri/
# are for those without it, and base/ alone runs on any node, on its CPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - gpu
patches:
  - target: {name: gpumemd|worker, kind: DaemonSet|Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/runtimeClassName, value: nvidia}
