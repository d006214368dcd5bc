locals {
  security_group_ids = concat([aws_security_group.nodes.id], var.security_group_ids)
}

module "role" {
  source = "../node-role"
  name   = "${var.name}-box-nodes"
}

resource "aws_iam_instance_profile" "nodes" {
  name = "${var.name}-box-nodes"
  role = module.role.name
}

resource "aws_eks_access_entry" "nodes" {
  cluster_name  = var.cluster.name
  principal_arn = module.role.arn
  type          = "EC2_LINUX"
}

resource "aws_security_group" "nodes" {
  name        = "${var.name}-box-nodes"
  description = "Nodes that run dev boxes"
  vpc_id      = var.cluster.vpc_id
}

# A deployment from before the gateway has this rule for its boxes' NodePorts. It stays for as long
# as those boxes run, and CHANGELOG.md says how to revoke it then.
removed {
  from = aws_vpc_security_group_ingress_rule.users

  lifecycle {
    destroy = false
  }
}

# EFA traffic has no IP address, so it passes only rules that name the group, in both directions.
resource "aws_vpc_security_group_ingress_rule" "peers" {
  security_group_id            = aws_security_group.nodes.id
  referenced_security_group_id = aws_security_group.nodes.id
  ip_protocol                  = "-1"
}

resource "aws_vpc_security_group_egress_rule" "peers" {
  security_group_id            = aws_security_group.nodes.id
  referenced_security_group_id = aws_security_group.nodes.id
  ip_protocol                  = "-1"
}

resource "aws_vpc_security_group_egress_rule" "internet" {
  security_group_id = aws_security_group.nodes.id
  cidr_ipv4         = "0.0.0.0/0"
  ip_protocol       = "-1"
}
