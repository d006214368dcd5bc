locals {
  settings = merge(var.settings, {
    GPUSLICE_PREFIX               = var.prefix
    GPUSLICE_GROUP_PREFIX         = var.group_prefix
    GPUSLICE_EVENT_BUS            = "default" # Auto Scaling sends its events to no other.
    GPUSLICE_QUEUE_BASE_URL       = trimsuffix(aws_sqs_queue.this["internal-queue"].url, "/${var.prefix}-internal-queue")
    GPUSLICE_DISK_CONTENTS_BUCKET = aws_s3_bucket.disk_contents.bucket
  })
}

resource "aws_cloudwatch_log_group" "this" {
  for_each = local.function_names

  name              = "/aws/lambda/${each.value}"
  retention_in_days = var.log_retention_days
}

# OpenTofu owns the configuration and `cargo lambda deploy` owns the code. The zip is read
# once, because a function cannot be created empty.
resource "aws_lambda_function" "this" {
  for_each = local.functions

  function_name = local.function_names[each.key]
  role          = aws_iam_role.function[each.key].arn
  runtime       = "provided.al2023"
  architectures = ["x86_64"]
  handler       = "bootstrap"
  filename      = "${var.package_dir}/${each.key}/bootstrap.zip"
  timeout       = each.value.timeout_seconds
  memory_size   = each.value.memory_mb

  environment {
    variables = local.settings
  }

  dynamic "vpc_config" {
    for_each = local.in_vpc ? [var.network] : []
    content {
      subnet_ids         = vpc_config.value.subnet_ids
      security_group_ids = vpc_config.value.security_group_ids
    }
  }

  depends_on = [aws_cloudwatch_log_group.this, aws_iam_role_policy.function, aws_iam_role_policy_attachment.vpc, aws_dynamodb_table.this]

  lifecycle {
    ignore_changes = [filename]

    precondition {
      condition     = length(jsonencode(local.settings)) <= 4096
      error_message = "The functions' settings are over Lambda's limit of 4 KB. List users by role instead of in iam_users, or shorten GPUSLICE_GPU_LIMITS."
    }
  }
}

# These wake themselves through a queue and bound such chains themselves. Lambda would cut a
# chain after about 16 hops.
resource "aws_lambda_function_recursion_config" "this" {
  for_each = toset([for queue in local.triggers.queues : queue.function])

  function_name  = aws_lambda_function.this[each.key].function_name
  recursive_loop = "Allow"
}
