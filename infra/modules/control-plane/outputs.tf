output "function_names" {
  description = "Each function's name in Lambda."
  value       = { for key, function in aws_lambda_function.this : key => function.function_name }
}

output "role_arns" {
  description = "Each function's role."
  value       = { for key, role in aws_iam_role.function : key => role.arn }
}

output "policy_arns" {
  description = "The policies for a user and for an operator."
  value       = { for key, policy in aws_iam_policy.people : key => policy.arn }
}

output "settings" {
  description = "The functions' environment variables."
  value       = local.settings
}

output "alarm_topic_arn" {
  description = "The SNS topic that alarms go to."
  value       = aws_sns_topic.alarms.arn
}
