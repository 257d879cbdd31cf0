# docs/guides/cluster.md installs the chart, and docs/deployment.md has its rules.
# Changes to `models` and `tenants` restart nothing.

image:
  repository: gpumemd
  tag: "" # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

gpu:
  # How the daemon's container gets the node's GPUs:
  #   runtimeClass    by the RuntimeClass below, which NVIDIA's GPU Operator makes
  #   defaultRuntime  NVIDIA's container runtime is the nodes' default
  #   nri             from the NRI plugin of the GPU Operator, 26.7 or later
  #   none            it runs on every node, and serves host memory
  access: runtimeClass
  runtimeClass: nvidia

# What every daemon loads by itself, with the keys of a [[model]] table (docs/loading.md). `tenant` may
# be left out if `tenants` has only one. These go in a ConfigMap, so put no secret in a URL.
models: []
# - {name: qwen, source: hf://Qwen/Qwen3-8B, load: start}

# The folders and URLs beneath which clients may load, unless their tenant has `model_roots`.
modelRoots: [/models]

# Each has the keys of the tenants file (docs/security.md), and may have `tokenSecret`: a Secret that
# the chart makes, with a random token for that tenant under the key `token`.
tenants:
  - name: inference
    tokenSecret: worker-token
# In place of `tenants`: a Secret with the key tenants.json. It is mounted at /etc/gpumemd/tenants,
# so a tenant's `peer_token_file` can be another of its keys.
existingTenantsSecret: ""

peers:
  # Daemons ask each other before a source. Each tenant of `tenants` gets a random read-only token for
  # that, unless it has a `peer_token_file`.
  enabled: true

# The certificate must name gpumemd.NAMESPACE.svc, and for peers gpumemd-peers.NAMESPACE.svc. With
# neither an existing Secret nor an issuer, the chart makes an authority and a certificate for ten years.
tls:
  existingSecret: ""
  # Of cert-manager, such as {name: internal, kind: ClusterIssuer}.
  issuerRef: {}
  # The Secret's key that has the authorities of other daemons' certificates.
  caKey: ca.crt
  # More names for a certificate from the chart or from cert-manager.
  extraNames: []

# All tenants load with these credentials, each only beneath its roots.
sources:
  huggingface:
    tokenSecret: "" # With the key `token`.
    endpoint: ""
  s3:
    credentialsSecret: "" # With AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and perhaps AWS_SESSION_TOKEN.
    region: ""
    endpoint: ""
serviceAccount:
  # For web identity, such as eks.amazonaws.com/role-arn. Pods get it when they are next made.
  annotations: {}

# Folders of each node. Kubernetes lets none of them change once the chart is installed.
hostPaths:
  socket: /run/gpumemd
  keeper: /run/gpumemd-keeper
  state: /var/lib/gpumemd
  models: /srv/models # The daemon sees it as /models.

# For daemon and keeper alike.
nodeSelector: {}
tolerations: []
priorityClassName: ""

daemon:
  resources:
    requests: {cpu: 500m, memory: 4Gi}
    # The daemon reads this, and gives clients three quarters of it as host memory.
    limits: {memory: 4Gi}
  extraArgs: [] # Such as --memory-limit=40GiB.
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  podAnnotations: {}

keeper:
  # For names and descriptors. The bundles' memory is not charged to it.
  resources:
    requests: {cpu: 10m, memory: 128Mi}

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap with the label grafana_dashboard, by which Grafana's sidecar finds it.
  dashboard: false
  # For all three, such as {release: kube-prometheus-stack}.
  labels: {}

# The example of deploy/worker.
worker:
  replicas: 0
  image:
    repository: gpumemd-worker
    tag: ""
    pullPolicy: IfNotPresent
  tokenSecret: worker-token
