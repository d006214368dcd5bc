output "group_names" {
  description = "Each Auto Scaling group's name, by key."
  value       = { for key, group in aws_autoscaling_group.this : key => group.name }

  precondition {
    condition = length(local.groups) == length(var.groups)
    error_message = join(" ", [
      for key, type in local.type_of : try(
        "node_groups[\"${key}\"] is a slice, which has no nodes of its own: give a ${var.skus[type].backing} group a mig_profile or on_demand_slicing.",
        "node_groups[\"${key}\"] is not in the catalog. A key is <type> or <type>-cr<letters or digits>, and the types are ${join(", ", local.physical_types)}.",
      ) if !contains(local.physical_types, type)
    ])
  }
}

output "efa_instance_types" {
  description = "The instance types that start with an EFA."
  value       = toset([for key, group in local.groups : group.instance_type if local.efa_cards[key] > 0])
}

output "platforms" {
  description = "The container platforms that the nodes run."
  value       = toset([for group in local.groups : group.arch == "arm64" ? "linux/arm64" : "linux/amd64"])
}

output "role_arn" {
  description = "The nodes' role."
  value       = module.role.arn
}

output "security_group_id" {
  description = "The nodes' security group."
  value       = aws_security_group.nodes.id
}
