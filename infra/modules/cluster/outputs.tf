output "cluster" {
  description = "The cluster, once it has nodes on which add-ons can start."
  value       = aws_eks_cluster.this
  depends_on  = [aws_eks_node_group.system]
}

output "subnets" {
  description = "The IDs of the public and the private subnets, by zone."
  value = {
    public  = { for zone, subnet in aws_subnet.public : zone => [subnet.id] }
    private = { for zone, subnet in aws_subnet.private : zone => [subnet.id] }
  }
}

output "api_is_open" {
  description = "Whether any address can reach the Kubernetes API."
  value       = contains(var.api_cidrs, "0.0.0.0/0")
}
