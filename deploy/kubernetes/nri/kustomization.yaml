# For the GPU Operator, 26.7 or later, with its NRI plugin. It then makes no RuntimeClass, and the
# daemon asks for the node's GPUs by an annotation. The plugin honours that only if the toolkit's
# variable NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES lists the namespace gpumemd.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
patches:
  - target: {name: gpumemd, kind: DaemonSet}
    patch: |-
      - op: add
        path: /spec/template/metadata/annotations/nvidia.cdi.k8s.io~1container.gpumemd
        value: management.nvidia.com/gpu=all
  # Before it unloads the driver, the Operator waits for the pods that have this selector.
  - target: {kind: DaemonSet}
    patch: |-
      - op: add
        path: /spec/template/spec/nodeSelector
        value: {nvidia.com/gpu.deploy.client: "true"}
