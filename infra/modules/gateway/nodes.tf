# Two small nodes that run only the gateway. Nodes for boxes come and go, and an existing cluster's
# own nodes are not ours to put behind a load balancer.

locals {
  # A target gets traffic only in a zone where the load balancer has a subnet.
  usable_subnets = {
    for kind, zones in var.subnets : kind => flatten([
      for zone, ids in zones : ids
      if can(local.balancer_subnets[zone]) && contains(data.aws_ec2_instance_type_offerings.this.locations, zone)
    ])
  }
  nodes_are_public = length(local.usable_subnets.private) == 0
}

data "aws_ec2_instance_type_offerings" "this" {
  location_type = "availability-zone"

  filter {
    name   = "instance-type"
    values = [var.options.instance_type]
  }
}

module "role" {
  source = "../node-role"
  name   = "${var.name}-nodes"
}

resource "aws_security_group" "nodes" {
  name        = "${var.name}-nodes"
  description = "Nodes that run the SSH gateway"
  vpc_id      = var.cluster.vpc_id
}

# This admits whatever the load balancer has admitted, although packets keep the user's address.
resource "aws_vpc_security_group_ingress_rule" "from_balancer" {
  for_each = toset(["ssh", "health"])

  security_group_id            = aws_security_group.nodes.id
  referenced_security_group_id = aws_security_group.balancer.id
  ip_protocol                  = "tcp"
  from_port                    = local.node_ports[each.key]
  to_port                      = local.node_ports[each.key]
}

resource "aws_vpc_security_group_egress_rule" "nodes" {
  security_group_id = aws_security_group.nodes.id
  cidr_ipv4         = "0.0.0.0/0"
  ip_protocol       = "-1"
}

resource "aws_vpc_security_group_ingress_rule" "boxes" {
  for_each = { own-network = [22, 22], host-network = [30000, 32767] }

  security_group_id            = var.box_security_group_id
  referenced_security_group_id = aws_security_group.nodes.id
  ip_protocol                  = "tcp"
  from_port                    = each.value[0]
  to_port                      = each.value[1]
}

resource "aws_launch_template" "this" {
  name = var.name

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  block_device_mappings {
    device_name = "/dev/xvda"
    ebs {
      volume_size = 20
      volume_type = "gp3"
      encrypted   = true
    }
  }

  network_interfaces {
    associate_public_ip_address = local.nodes_are_public
    security_groups             = concat([aws_security_group.nodes.id], var.security_group_ids)
    delete_on_termination       = true
  }

  dynamic "tag_specifications" {
    for_each = ["instance", "volume"]
    content {
      resource_type = tag_specifications.value
      tags          = merge(var.tags, { Name = var.name })
    }
  }
}

resource "aws_eks_node_group" "this" {
  cluster_name           = var.cluster.name
  node_group_name_prefix = "${var.name}-"
  version                = var.cluster.version
  node_role_arn          = module.role.arn
  subnet_ids             = local.usable_subnets[local.nodes_are_public ? "public" : "private"]
  ami_type               = "AL2023_x86_64_STANDARD"
  instance_types         = [var.options.instance_type]
  labels                 = { "gpuslice/gateway" = "true" }

  # EKS waits 15 minutes for a node's pods, and one open login would fail the whole update.
  force_update_version = true

  taint {
    key    = "gpuslice/gateway"
    value  = "true"
    effect = "NO_SCHEDULE"
  }

  launch_template {
    id      = aws_launch_template.this.id
    version = aws_launch_template.this.latest_version
  }

  scaling_config {
    min_size     = 2
    desired_size = 2
    max_size     = 2
  }

  lifecycle {
    create_before_destroy = true

    precondition {
      condition     = length(flatten(values(local.usable_subnets))) > 0
      error_message = "EC2 offers ${var.options.instance_type} in no zone that the gateway has a subnet in. Choose another x86-64 type, as in gateway = { instance_type = \"m6i.large\" }."
    }
  }
}
