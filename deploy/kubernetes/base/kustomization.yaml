# Needs the secrets gpumemd-tls, gpumemd-tenants and worker-token: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpumemd
resources:
  - namespace.yaml
  - volumes.yaml
  - keeper.yaml
  - daemon.yaml
  - worker.yaml
images:
  - {name: gpumemd, newTag: 0.1.0}
  - {name: gpumemd-worker, newTag: 0.1.0}
