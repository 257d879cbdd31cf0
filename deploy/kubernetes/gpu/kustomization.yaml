# For GPU nodes whose default container runtime is NVIDIA's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: pods.yaml
  - path: nodes.yaml
    target: {kind: DaemonSet}
