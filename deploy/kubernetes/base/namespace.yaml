apiVersion: v1
kind: Namespace
metadata:
  name: gpumemd
  labels:
    pod-security.kubernetes.io/enforce: baseline
