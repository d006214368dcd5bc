locals {
  max_pattern_length = 2048

  # Each name exactly, so that no virtual SKU matches. A catalog too long for one pattern is
  # matched by its prefix: a needless refresh does no harm.
  named_groups = flatten([
    for type in var.physical_types : ["${var.group_prefix}-${type}", { prefix = "${var.group_prefix}-${type}-cr" }]
  ])
  group_patterns = [
    for groups in [local.named_groups, [{ prefix = "${var.group_prefix}-" }]] :
    jsonencode(merge(local.triggers.rules["instances-changed"].pattern, { detail = { AutoScalingGroupName = groups } }))
  ]
  group_pattern = [for pattern in local.group_patterns : pattern if length(pattern) <= local.max_pattern_length][0]

  rules = merge(
    {
      for key, rule in local.triggers.rules : key => {
        function = rule.function
        pattern  = key == "instances-changed" ? local.group_pattern : jsonencode(rule.pattern)
        schedule = null
      }
    },
    {
      for key, function in local.functions : "${key}-tick" => { function = key, pattern = null, schedule = function.schedule }
      if can(function.schedule)
    },
  )
}

resource "aws_lambda_event_source_mapping" "this" {
  for_each = local.triggers.queues

  event_source_arn        = aws_sqs_queue.this[each.key].arn
  function_name           = aws_lambda_function.this[each.value.function].arn
  batch_size              = each.value.batch_size
  function_response_types = ["ReportBatchItemFailures"]
  enabled                 = !var.paused

  # Every pass lists the cluster, so a flood of requests must not become a flood of passes.
  scaling_config {
    maximum_concurrency = 10
  }
}

resource "aws_cloudwatch_event_rule" "this" {
  for_each = local.rules

  name                = "${var.function_prefix}-${each.key}"
  event_pattern       = each.value.pattern
  schedule_expression = each.value.schedule
  state               = var.paused ? "DISABLED" : "ENABLED"
}

resource "aws_lambda_permission" "rule" {
  for_each = local.rules

  statement_id  = each.key
  action        = "lambda:InvokeFunction"
  function_name = aws_lambda_function.this[each.value.function].function_name
  principal     = "events.amazonaws.com"
  source_arn    = aws_cloudwatch_event_rule.this[each.key].arn
}

resource "aws_cloudwatch_event_target" "this" {
  for_each = local.rules

  rule      = aws_cloudwatch_event_rule.this[each.key].name
  target_id = each.value.function
  arn       = aws_lambda_function.this[each.value.function].arn

  depends_on = [aws_lambda_permission.rule]
}

# The next tick does the same work, so a failed or late event is dropped.
resource "aws_lambda_function_event_invoke_config" "this" {
  for_each = toset([for rule in local.rules : rule.function])

  function_name                = aws_lambda_function.this[each.key].function_name
  maximum_retry_attempts       = 0
  maximum_event_age_in_seconds = 60
}
