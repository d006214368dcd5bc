# The file system behind /shared-personal. The CSI driver gives each user an access point in it.

variable "name" {
  description = "The name of the file system and of its security group."
  type        = string
}

variable "vpc_id" {
  description = "The cluster's VPC."
  type        = string
}

variable "subnet_ids" {
  description = "One subnet for each zone that has nodes, by zone."
  type        = map(string)
}

variable "nodes" {
  description = "The role and the security group of the nodes that mount it."
  type        = object({ role_arn = string, security_group_id = string })
}

resource "aws_efs_file_system" "this" {
  encrypted       = true
  throughput_mode = "elastic"
  tags            = { Name = var.name }

  lifecycle {
    prevent_destroy = true
  }
}

# A box shares its node's security group, and without a policy any NFS client in it could read
# everyone's files. This one asks for the node's credentials, which a box cannot get.
resource "aws_efs_file_system_policy" "this" {
  file_system_id = aws_efs_file_system.this.id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = { AWS = var.nodes.role_arn }
      Action    = ["elasticfilesystem:ClientMount", "elasticfilesystem:ClientWrite"]
      Resource  = aws_efs_file_system.this.arn
      Condition = { Bool = { "aws:SecureTransport" = "true" } }
    }]
  })
}

resource "aws_security_group" "this" {
  name        = var.name
  description = "NFS from the nodes that run dev boxes"
  vpc_id      = var.vpc_id
}

resource "aws_vpc_security_group_ingress_rule" "nfs" {
  security_group_id            = aws_security_group.this.id
  referenced_security_group_id = var.nodes.security_group_id
  ip_protocol                  = "tcp"
  from_port                    = 2049
  to_port                      = 2049
}

resource "aws_efs_mount_target" "this" {
  for_each = var.subnet_ids

  file_system_id  = aws_efs_file_system_policy.this.file_system_id
  subnet_id       = each.value
  security_groups = [aws_security_group.this.id]
}

output "file_system_id" {
  description = "The file system."
  value       = aws_efs_file_system.this.id
}
