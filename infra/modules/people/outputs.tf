output "settings" {
  description = "The environment variables that tell the functions whom to trust."
  value       = { for name, list in local.trusted : name => list if list != "" }
}

output "operator_arns" {
  description = "Each operator role's ARN, by name."
  value       = { for name in var.operator_roles : name => data.aws_iam_role.this[name].arn }
}
