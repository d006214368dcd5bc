locals {
  rbac_text = replace(
    replace(file("${path.module}/../../schema/rbac.yaml"), "/(?m): gpu-dev\\r?$/", ": \"${var.namespace}\""),
    "/(?m): gpu-operator\\r?$/", ": \"${var.gpu_operator_namespace}\"",
  )

  # Deleting a namespace would delete the disks in it.
  rbac = [
    for object in [for document in split("\n---", local.rbac_text) : yamldecode(document)] :
    merge(object, {
      metadata = merge(object.metadata, { annotations = object.kind == "Namespace" ? { "helm.sh/resource-policy" = "keep" } : {} })
    })
  ]
}

resource "helm_release" "access" {
  name      = "gpuslice-access"
  namespace = "kube-system"
  chart     = "${path.module}/manifests"
  values    = [yamlencode({ objects = local.rbac })]

  # A cluster that has run gpu-dev has the namespaces and the service account already.
  take_ownership = true

  # The entries exist only once the cluster has nodes and answers.
  depends_on = [aws_eks_access_entry.this]
}

resource "aws_eks_access_entry" "this" {
  for_each = var.principals

  cluster_name      = var.cluster_name
  principal_arn     = each.value.arn
  kubernetes_groups = ["gpuslice:${each.value.group}"]
}
