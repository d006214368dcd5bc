# A VPC and an EKS cluster, with two small nodes for DNS and the controllers.

data "aws_partition" "this" {}
data "aws_region" "this" {}

resource "aws_iam_role" "cluster" {
  name = "${var.name}-cluster"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "eks.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy_attachment" "cluster" {
  role       = aws_iam_role.cluster.name
  policy_arn = "arn:${data.aws_partition.this.partition}:iam::aws:policy/AmazonEKSClusterPolicy"
}

resource "aws_eks_cluster" "this" {
  name     = var.name
  version  = var.kubernetes_version
  role_arn = aws_iam_role.cluster.arn

  # The cluster alone knows which snapshot holds which user's disk.
  deletion_protection = true

  # Extended support costs six times as much. Without it, EKS upgrades a version that is too old.
  upgrade_policy {
    support_type = "STANDARD"
  }

  access_config {
    authentication_mode                         = "API"
    bootstrap_cluster_creator_admin_permissions = true
  }

  kubernetes_network_config {
    ip_family = "ipv4"
  }

  # EKS cannot move to other zones later, so only the first two hold its interfaces.
  vpc_config {
    subnet_ids              = [for zone in slice(var.zones, 0, 2) : aws_subnet.private[zone].id]
    endpoint_private_access = true
    public_access_cidrs     = var.api_cidrs
  }

  depends_on = [aws_iam_role_policy_attachment.cluster]

  # EKS refuses the change for a cluster that is in extended support already.
  lifecycle {
    ignore_changes = [upgrade_policy]
  }
}

module "system_role" {
  source = "../node-role"
  name   = "${var.name}-system-nodes"
}

resource "aws_launch_template" "system" {
  name = "${var.name}-system-nodes"

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  block_device_mappings {
    device_name = "/dev/xvda"
    ebs {
      volume_size = 50
      volume_type = "gp3"
      encrypted   = true
    }
  }
}

resource "aws_eks_node_group" "system" {
  cluster_name    = aws_eks_cluster.this.name
  node_group_name = "system"
  version         = aws_eks_cluster.this.version
  node_role_arn   = module.system_role.arn
  subnet_ids      = aws_eks_cluster.this.vpc_config[0].subnet_ids
  ami_type        = "AL2023_x86_64_STANDARD"
  instance_types  = ["m6i.large"]

  launch_template {
    id      = aws_launch_template.system.id
    version = aws_launch_template.system.latest_version
  }

  scaling_config {
    min_size     = 2
    desired_size = 2
    max_size     = 2
  }

  depends_on = [aws_route.internet, aws_route_table_association.public, aws_route_table_association.private]
}
