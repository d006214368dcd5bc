output "settings" {
  description = "The environment variables that name what this module puts in the cluster."
  value = merge(
    {
      GPUSLICE_NAMESPACE             = var.namespace
      GPUSLICE_MIG_NAMESPACE         = var.gpu_operator_namespace
      GPUSLICE_MIG_CONFIG_MAP        = kubernetes_config_map_v1.mig.metadata[0].name
      GPUSLICE_STORAGE_CLASS         = local.disk_class
      GPUSLICE_RESTORE_STORAGE_CLASS = local.restore_class
      GPUSLICE_SNAPSHOT_CLASS        = local.disk_class
    },
    length(var.file_systems) > 0 ? { GPUSLICE_SHARED_STORAGE_CLASS = local.shared_class } : {},
  )

  # No function starts before it may use the cluster.
  depends_on = [helm_release.storage]
}
