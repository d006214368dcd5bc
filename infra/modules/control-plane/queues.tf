resource "aws_sqs_queue" "dead_letters" {
  for_each = local.dead_letter_queues

  name                      = "${var.prefix}-${each.key}"
  message_retention_seconds = 14 * 86400
  sqs_managed_sse_enabled   = true
}

resource "aws_sqs_queue" "this" {
  for_each = local.triggers.queues

  name                       = "${var.prefix}-${each.key}"
  visibility_timeout_seconds = each.value.visibility_seconds
  max_message_size           = 1024 * 1024 # The client's largest request, which has a build context in it.
  sqs_managed_sse_enabled    = true

  redrive_policy = jsonencode({
    deadLetterTargetArn = aws_sqs_queue.dead_letters[each.value.dead_letters].arn
    maxReceiveCount     = each.value.max_receives
  })

  # Users may hold a wider policy than ours, such as sqs:SendMessage on the whole prefix.
  policy = each.key == local.request_queue ? null : jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Sid       = "OnlyFunctionsAndOperatorsSend"
      Effect    = "Deny"
      Principal = "*"
      Action    = "sqs:SendMessage"
      Resource  = local.queue_arns[each.key]
      Condition = { ArnNotEquals = { "aws:PrincipalArn" = concat(values(local.role_arns), var.operator_arns) } }
    }]
  })
}
