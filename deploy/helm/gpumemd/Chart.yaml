apiVersion: v2
name: gpumemd
description: A daemon on each node that owns its GPU memory, and shares models among workers and nodes.
type: application
version: 0.1.0
appVersion: 0.1.0
# For probes by gRPC.
kubeVersion: ">=1.27.0-0"
