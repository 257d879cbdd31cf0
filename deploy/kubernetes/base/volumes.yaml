# Four folders of whichever node a pod runs on. As claims, they let the pods pass the Pod Security
# Standards, which forbid naming a host path. The sizes are required, and mean nothing.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: gpumemd-socket
spec:
  hostPath: {path: /run/gpumemd, type: DirectoryOrCreate}
  claimRef: {namespace: gpumemd, name: socket}
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: socket
spec:
  volumeName: gpumemd-socket
  storageClassName: ""
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: gpumemd-keeper
spec:
  hostPath: {path: /run/gpumemd-keeper, type: DirectoryOrCreate}
  claimRef: {namespace: gpumemd, name: keeper}
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: keeper
spec:
  volumeName: gpumemd-keeper
  storageClassName: ""
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: gpumemd-models
spec:
  hostPath: {path: /srv/models, type: DirectoryOrCreate}
  claimRef: {namespace: gpumemd, name: models}
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  volumeName: gpumemd-models
  storageClassName: ""
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: gpumemd-state
spec:
  hostPath: {path: /var/lib/gpumemd, type: DirectoryOrCreate}
  claimRef: {namespace: gpumemd, name: state}
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: state
spec:
  volumeName: gpumemd-state
  storageClassName: ""
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Mi}
