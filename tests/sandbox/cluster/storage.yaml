# What the EBS and EFS CSI drivers and the snapshot controller would bring. The definitions check
# only what the stand-in driver relies on.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumesnapshots.snapshot.storage.k8s.io
  annotations: { api-approved.kubernetes.io: "unapproved, a stand-in" }
spec:
  group: snapshot.storage.k8s.io
  names: { kind: VolumeSnapshot, plural: volumesnapshots }
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      subresources: { status: {} }
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [source]
              properties:
                volumeSnapshotClassName: { type: string }
                source:
                  type: object
                  minProperties: 1
                  maxProperties: 1
                  properties:
                    persistentVolumeClaimName: { type: string }
                    volumeSnapshotContentName: { type: string }
            status: { type: object, x-kubernetes-preserve-unknown-fields: true }
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumesnapshotcontents.snapshot.storage.k8s.io
  annotations: { api-approved.kubernetes.io: "unapproved, a stand-in" }
spec:
  group: snapshot.storage.k8s.io
  names: { kind: VolumeSnapshotContent, plural: volumesnapshotcontents }
  scope: Cluster
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [deletionPolicy, driver, source, volumeSnapshotRef]
              x-kubernetes-preserve-unknown-fields: true
            status: { type: object, x-kubernetes-preserve-unknown-fields: true }
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumesnapshotclasses.snapshot.storage.k8s.io
  annotations: { api-approved.kubernetes.io: "unapproved, a stand-in" }
spec:
  group: snapshot.storage.k8s.io
  names: { kind: VolumeSnapshotClass, plural: volumesnapshotclasses }
  scope: Cluster
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [deletionPolicy, driver]
          x-kubernetes-preserve-unknown-fields: true
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: gpuslice-disk
  # These steer the stand-in driver.
  annotations:
    sandbox.gpuslice/volumes: work
    sandbox.gpuslice/snapshots: work
    sandbox.gpuslice/snapshot-delay: "0"
    sandbox.gpuslice/detach-delay: "0"
driver: ebs.csi.aws.com
deletionPolicy: Delete
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: gpuslice-disk
provisioner: ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Delete
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: gpuslice-disk-restore
provisioner: ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
reclaimPolicy: Delete
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: gpuslice-shared
provisioner: efs.csi.aws.com
reclaimPolicy: Retain
