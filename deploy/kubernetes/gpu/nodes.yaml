# Where the daemon and the keeper run: on nodes with a GPU, unless its driver is being changed.
#
# Both hold the driver's files open, so it cannot be unloaded while either runs, and the GPU Operator
# evicts no DaemonSet. It does change these two labels meanwhile, and the pods then leave the node.
# NotIn also holds where a label does not exist.
- op: add
  path: /spec/template/spec/affinity
  value:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          # The GPU Operator's label. Set it yourself on nodes that have none of these.
          - matchExpressions:
              - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
              - &client-not-paused
                key: nvidia.com/gpu.deploy.client # Since the Operator's release 26.7.
                operator: NotIn
                values: ["false", paused-for-driver-upgrade, paused-for-mig-change]
              - &plugin-not-paused
                key: nvidia.com/gpu.deploy.device-plugin
                operator: NotIn
                values: [paused-for-driver-upgrade, paused-for-mig-change]
          # Node Feature Discovery's, in the forms that its configuration can give.
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
              - *client-not-paused
              - *plugin-not-paused
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
              - *client-not-paused
              - *plugin-not-paused
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
              - *client-not-paused
              - *plugin-not-paused
- op: add
  path: /spec/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
