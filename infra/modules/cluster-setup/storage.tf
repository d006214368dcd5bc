locals {
  disk_class    = "gpuslice-disk"
  restore_class = "gpuslice-disk-restore"
  shared_class  = "gpuslice-shared"

  disk_parameters = { type = "gp3", encrypted = "true", throughput = "500", "csi.storage.k8s.io/fstype" = "ext4" }
  ebs_class = {
    apiVersion        = "storage.k8s.io/v1"
    kind              = "StorageClass"
    provisioner       = "ebs.csi.aws.com"
    volumeBindingMode = "WaitForFirstConsumer"
    reclaimPolicy     = "Delete"
  }

  # The functions delete a volume only after its snapshot is ready, and a snapshot only to prune it.
  disk_classes = [
    merge(local.ebs_class, { metadata = { name = local.disk_class }, parameters = local.disk_parameters }),
    # A restored volume is otherwise fetched block by block, as it is read. The rate, in MiB/s, has a
    # class of its own because it is only for volumes that have a snapshot.
    merge(local.ebs_class, {
      metadata   = { name = local.restore_class }
      parameters = merge(local.disk_parameters, { volumeInitializationRate = "200" })
    }),
    {
      apiVersion     = "snapshot.storage.k8s.io/v1"
      kind           = "VolumeSnapshotClass"
      metadata       = { name = local.disk_class }
      driver         = "ebs.csi.aws.com"
      deletionPolicy = "Delete"
    },
  ]

  shared_classes = [
    for id in var.file_systems : {
      apiVersion    = "storage.k8s.io/v1"
      kind          = "StorageClass"
      metadata      = { name = local.shared_class }
      provisioner   = "efs.csi.aws.com"
      reclaimPolicy = "Retain"
      mountOptions  = ["tls", "iam"]
      parameters = {
        provisioningMode = "efs-ap"
        fileSystemId     = id
        directoryPerms   = "700"
        uid              = "1081" # The login dev.
        gid              = "1081"
        # A claim that is made again finds its old files.
        subPathPattern        = "$${.PVC.name}"
        ensureUniqueDirectory = "false"
      }
    }
  ]
}

resource "helm_release" "storage" {
  name      = "gpuslice-storage"
  namespace = "kube-system"
  chart     = "${path.module}/manifests"
  values    = [yamlencode({ objects = concat(local.disk_classes, local.shared_classes) })]

  depends_on = [helm_release.access, aws_eks_addon.this]
}
