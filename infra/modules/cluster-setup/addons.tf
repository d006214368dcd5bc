data "aws_partition" "this" {}

locals {
  # The first EBS policy, since its successor refuses the untagged volumes of a move from gpu-dev.
  offered_drivers = merge(
    { aws-ebs-csi-driver = { service_account = "ebs-csi-controller-sa", policy = "AmazonEBSCSIDriverPolicy" } },
    length(var.file_systems) > 0 ? { aws-efs-csi-driver = { service_account = "efs-csi-controller-sa", policy = "AmazonEFSCSIDriverPolicy" } } : {},
  )
  drivers = { for name, driver in local.offered_drivers : name => driver if !contains(var.already_installed, name) }

  addons = setsubtract(
    concat(["vpc-cni", "eks-pod-identity-agent", "snapshot-controller"], var.own_cluster ? ["coredns", "kube-proxy"] : []),
    var.already_installed,
  )

  cni = merge(
    # Without this, EKS accepts a NetworkPolicy and ignores it.
    { enableNetworkPolicy = "true" },
    # By default a large node hoards up to 100 of its subnet's addresses.
    var.own_cluster ? { env = { WARM_IP_TARGET = "4" } } : {},
  )

  # A snapshot is polled ever more slowly, by default up to every 30 minutes.
  ebs = { sidecars = { snapshotter = { additionalArgs = ["--retry-interval-max=30s"] } } }

  # In someone else's cluster a conflict stops the deploy, and their settings stay.
  on_conflict = var.own_cluster ? "OVERWRITE" : "NONE"
}

resource "aws_eks_addon" "this" {
  for_each = local.addons

  cluster_name = var.cluster_name
  addon_name   = each.key

  configuration_values = each.key == "vpc-cni" ? jsonencode(local.cni) : null

  resolve_conflicts_on_create = local.on_conflict
  resolve_conflicts_on_update = local.on_conflict
  preserve                    = true # Other workloads may have come to rely on it.
}

resource "aws_iam_role" "driver" {
  for_each = local.drivers

  name = "${var.name}-${each.key}"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = ["sts:AssumeRole", "sts:TagSession"], Principal = { Service = "pods.eks.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy_attachment" "driver" {
  for_each = local.drivers

  role       = aws_iam_role.driver[each.key].name
  policy_arn = "arn:${data.aws_partition.this.partition}:iam::aws:policy/service-role/${each.value.policy}"
}

resource "aws_eks_pod_identity_association" "driver" {
  for_each = local.drivers

  cluster_name    = var.cluster_name
  namespace       = "kube-system"
  service_account = each.value.service_account
  role_arn        = aws_iam_role.driver[each.key].arn
}

resource "aws_eks_addon" "driver" {
  for_each = local.drivers

  cluster_name                = var.cluster_name
  addon_name                  = each.key
  configuration_values        = each.key == "aws-ebs-csi-driver" ? jsonencode(local.ebs) : null
  resolve_conflicts_on_create = local.on_conflict
  resolve_conflicts_on_update = local.on_conflict

  # The EBS driver takes snapshots only if their CRDs are there when it is installed.
  depends_on = [aws_eks_addon.this, aws_iam_role_policy_attachment.driver, aws_eks_pod_identity_association.driver]
}
