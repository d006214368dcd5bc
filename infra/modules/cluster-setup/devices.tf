# The reconciler adds entries, so this is written once and never again.
resource "kubernetes_config_map_v1" "mig" {
  metadata {
    name      = "gpuslice-mig-config"
    namespace = var.gpu_operator_namespace
  }

  data = { "config.yaml" = yamlencode({ version = "v1", mig-configs = var.mig_configs }) }

  depends_on = [helm_release.access]

  lifecycle {
    ignore_changes = [data, metadata[0].annotations, metadata[0].labels]
  }
}

resource "helm_release" "gpu_operator" {
  count = contains(var.already_installed, "gpu-operator") ? 0 : 1

  name       = "gpu-operator"
  namespace  = var.gpu_operator_namespace
  repository = "https://helm.ngc.nvidia.com/nvidia"
  chart      = "gpu-operator"
  version    = "v26.7.0"
  timeout    = 900

  values = [yamlencode({
    # The EKS image has both.
    driver  = { enabled = false }
    toolkit = { enabled = false }
    # That image ignores NVIDIA_VISIBLE_DEVICES in an unprivileged pod, so devices go by CDI.
    cdi = { enabled = true }
    # Whole GPUs and several profiles share a node.
    mig = { strategy = "mixed" }
    migManager = {
      config = { name = kubernetes_config_map_v1.mig.metadata[0].name, create = false, default = "all-disabled" }
      env = [
        { name = "WITH_REBOOT", value = tostring(var.allow_mig_reboot) },
        # It stops the unit of this name for a change of mode, and after a failure may never start
        # it again. The kubelet holds no GPU open, and a unit that does not exist is skipped.
        { name = "HOST_KUBELET_SYSTEMD_SERVICE", value = "gpuslice-none.service" },
      ]
    }
  })]

  depends_on = [aws_eks_addon.this]
}

resource "helm_release" "efa" {
  count = contains(var.already_installed, "efa-device-plugin") || length(var.efa_instance_types) == 0 ? 0 : 1

  name       = "aws-efa-k8s-device-plugin"
  namespace  = "kube-system"
  repository = "https://aws.github.io/eks-charts"
  chart      = "aws-efa-k8s-device-plugin"
  version    = "v0.5.29"

  # It exits on a node that has the right type and no EFA, which is no reason to fail a deploy.
  wait = false

  values = [yamlencode({
    supportedInstanceLabels = { keys = ["node.kubernetes.io/instance-type"], values = sort(var.efa_instance_types) }
    tolerations             = [{ key = "nvidia.com/gpu", operator = "Exists", effect = "NoSchedule" }]
  })]

  depends_on = [helm_release.access]
}
