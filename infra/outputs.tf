output "environment" {
  description = "Shell lines that point the gpuslice command at this deployment."
  value = join("", [
    for name, value in merge(module.control_plane.settings, {
      AWS_REGION           = var.region
      GPUSLICE_CATALOG     = var.catalog_file
      GPUSLICE_POD_OVERLAY = var.pod_overlay_file
    }) : "export ${name}='${replace(value, "'", "'\\''")}'\n" if value != null
  ])
}

output "functions" {
  description = "Each function's name in Lambda."
  value       = module.control_plane.function_names
}

output "gateway_dns_name" {
  description = "The load balancer's own name, for the CNAME record of gateway.hostname."
  value       = module.gateway.dns_name
}

output "policy_arns" {
  description = "The policies for users and operators, for roles that OpenTofu cannot attach them to."
  value       = module.control_plane.policy_arns
}

output "alarm_topic_arn" {
  description = "The SNS topic that alarms go to."
  value       = module.control_plane.alarm_topic_arn
}

output "groups" {
  description = "Each Auto Scaling group's name."
  value       = module.node_groups.group_names
}

output "image" {
  description = "What `make image` pushes, and for which platforms."
  value       = { name = local.own_image, platforms = setunion(module.node_groups.platforms, ["linux/amd64"]) }
}
