# What an EKS node needs, and no more: to join, to pull images and to give pods addresses.

data "aws_partition" "this" {}

variable "name" {
  description = "The role's name."
  type        = string
}

resource "aws_iam_role" "this" {
  name = var.name
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy_attachment" "this" {
  for_each = toset(["AmazonEKSWorkerNodePolicy", "AmazonEC2ContainerRegistryPullOnly", "AmazonEKS_CNI_Policy"])

  role       = aws_iam_role.this.name
  policy_arn = "arn:${data.aws_partition.this.partition}:iam::aws:policy/${each.key}"
}

output "name" {
  description = "The role's name, once it has its policies."
  value       = aws_iam_role.this.name
  depends_on  = [aws_iam_role_policy_attachment.this]
}

output "arn" {
  description = "The role's ARN, once it has its policies."
  value       = aws_iam_role.this.arn
  depends_on  = [aws_iam_role_policy_attachment.this]
}
