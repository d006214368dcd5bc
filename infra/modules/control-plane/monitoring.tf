locals {
  alarms = merge(
    {
      stale-availability = {
        description = "Availability has not been refreshed for five minutes. Run `gpuslice doctor`."
        metric      = { namespace = "gpuslice", name = "AvailabilityRefreshed", stat = "Sum", dimensions = { Prefix = var.prefix } }
        comparison  = "LessThanThreshold"
        missing     = "breaching"
      }
      failed-snapshots = {
        description = "A disk could not be saved: its snapshot failed and is being retried, or someone deleted its volume. The functions' logs name the disk."
        metric      = { namespace = "gpuslice", name = "SnapshotsFailed", stat = "Sum", dimensions = { Prefix = var.prefix } }
      }
      stalled-work = {
        description = "Something has been tried again for 15 minutes without success. Search the expiry function's log for the field `stalled`."
        metric      = { namespace = "gpuslice", name = "StalledWork", stat = "Maximum", dimensions = { Prefix = var.prefix } }
        periods     = 3
      }
      broken-nodes = {
        description = "A node is billed and serves nobody, or an instance never joined the cluster. `gpuslice doctor` says which, and why."
        metric      = { namespace = "gpuslice", name = "BrokenNodes", stat = "Maximum", dimensions = { Prefix = var.prefix } }
      }
      stuck-nodes = {
        description = "A node is stuck between two MIG layouts. `gpuslice fleet` says which, and why."
        metric      = { namespace = "gpuslice", name = "StuckNodes", stat = "Maximum", dimensions = { Prefix = var.prefix } }
      }
    },
    {
      for key, name in local.function_names : "${key}-errors" => {
        description = "${name} has failed in two periods in a row. Read the log group /aws/lambda/${name}."
        metric      = { namespace = "AWS/Lambda", name = "Errors", stat = "Sum", dimensions = { FunctionName = name } }
        periods     = 2
      }
    },
    {
      for key in local.dead_letter_queues : key => {
        description = "${var.prefix}-${key} holds messages that kept failing. Run `gpuslice doctor`."
        metric = {
          namespace = "AWS/SQS"
          # The sweep keeps hidden the messages that it has read.
          name       = "ApproximateNumberOfMessages${contains(local.grants.reservation-expiry.peek, key) ? "NotVisible" : "Visible"}"
          stat       = "Maximum"
          dimensions = { QueueName = "${var.prefix}-${key}" }
        }
      }
    },
  )

  charts = concat(
    [
      for metric in ["Available", "Queued", "Total"] : {
        title = "${metric}, by SKU"
        metrics = [[{
          expression = "SEARCH('{gpuslice,Prefix,Sku} Prefix=\"${var.prefix}\" MetricName=\"${metric}\"', 'Average', 60)"
          label      = "$${PROP('Dim.Sku')}"
        }]]
      }
    ],
    [
      for metric, stat in { Duration = "p95", Errors = "Sum", Invocations = "Sum", Throttles = "Sum" } : {
        title                        = "${metric} (${stat})"
        stat                         = stat
        metrics                      = [for name in local.function_names : ["AWS/Lambda", metric, "FunctionName", name]]
      }
    ],
    [{
      title   = "Age of the oldest message, in seconds"
      stat    = "Maximum"
      metrics = [for key in local.all_queues : ["AWS/SQS", "ApproximateAgeOfOldestMessage", "QueueName", "${var.prefix}-${key}"]]
    }],
  )
}

resource "aws_sns_topic" "alarms" {
  name = "${var.function_prefix}-alarms"
}

resource "aws_sns_topic_subscription" "email" {
  for_each = var.alarm_emails

  topic_arn = aws_sns_topic.alarms.arn
  protocol  = "email"
  endpoint  = each.value
}

resource "aws_cloudwatch_metric_alarm" "this" {
  for_each = local.alarms

  alarm_name          = "${var.function_prefix}-${each.key}"
  alarm_description   = each.value.description
  comparison_operator = try(each.value.comparison, "GreaterThanOrEqualToThreshold")
  threshold           = 1
  evaluation_periods  = try(each.value.periods, 1)
  treat_missing_data  = try(each.value.missing, "notBreaching")
  actions_enabled     = !var.paused
  alarm_actions       = [aws_sns_topic.alarms.arn]
  ok_actions          = [aws_sns_topic.alarms.arn]

  namespace   = each.value.metric.namespace
  metric_name = each.value.metric.name
  dimensions  = each.value.metric.dimensions
  statistic   = each.value.metric.stat
  period      = 300
}

resource "aws_cloudwatch_dashboard" "this" {
  dashboard_name = var.function_prefix
  dashboard_body = jsonencode({
    widgets = concat(
      [{ type = "alarm", width = 24, height = 3, properties = { title = "Alarms", alarms = [for alarm in aws_cloudwatch_metric_alarm.this : alarm.arn] } }],
      [for chart in local.charts : { type = "metric", width = 12, height = 6, properties = merge(chart, { region = local.region, period = 60 }) }],
    )
  })
}
