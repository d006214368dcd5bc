mock_provider "aws" {
  mock_data "aws_caller_identity" { defaults = { account_id = "123456789012" } }
  mock_data "aws_partition" { defaults = { partition = "aws" } }
  mock_data "aws_region" { defaults = { region = "us-east-2" } }
  mock_resource "aws_iam_role" { defaults = { arn = "arn:aws:iam::123456789012:role/mock" } }
  mock_resource "aws_lambda_function" { defaults = { arn = "arn:aws:lambda:us-east-2:123456789012:function:mock" } }
  mock_resource "aws_cloudwatch_event_rule" { defaults = { arn = "arn:aws:events:us-east-2:123456789012:rule/mock" } }
  mock_resource "aws_sns_topic" { defaults = { arn = "arn:aws:sns:us-east-2:123456789012:mock" } }
}

variables {
  prefix             = "pytorch-gpu-dev"
  function_prefix    = "pytorch-gpu-dev"
  group_prefix       = "pytorch-gpu-dev-gpu-nodes"
  physical_types     = [for sku in yamldecode(file("../shared/core/catalog.yaml")).skus : sku.name if can(sku.instance_type)]
  package_dir        = "zips"
  settings           = {}
  network            = { subnet_ids = ["subnet-1"], security_group_ids = ["sg-1"] }
  operator_arns      = []
  paused             = false
  log_retention_days = 30
  alarm_emails       = []
}

run "the_rule_matches_real_groups_and_no_virtual_sku" {
  command = plan
  module { source = "./modules/control-plane" }

  assert {
    condition = alltrue([
      for event in [for name in ["asg-launch", "asg-terminate"] : jsondecode(file("../events/${name}.json"))] : alltrue([
        for pattern in [jsondecode(aws_cloudwatch_event_rule.this["instances-changed"].event_pattern)] :
        contains(pattern.source, event.source) && contains(pattern.detail-type, event.detail-type) && anytrue([
          for matcher in pattern.detail.AutoScalingGroupName :
          try(startswith(event.detail.AutoScalingGroupName, matcher.prefix), event.detail.AutoScalingGroupName == matcher)
        ])
      ])
    ])
    error_message = "The sample events of Auto Scaling do not match the rule."
  }

  assert {
    condition = alltrue([
      for suffix, expected in { h100 = true, h100-cr3 = true, t4-small = true, h100-mig-1g = false, h100-mig-1g-cr0 = false, h1000 = false } :
      expected == anytrue([
        for matcher in jsondecode(aws_cloudwatch_event_rule.this["instances-changed"].event_pattern).detail.AutoScalingGroupName :
        try(startswith("${var.group_prefix}-${suffix}", matcher.prefix), "${var.group_prefix}-${suffix}" == matcher)
      ])
    ])
    error_message = "The rule must match each physical type's groups, and nothing else."
  }
}

run "nothing_may_write_by_wildcard" {
  command = plan
  module { source = "./modules/control-plane" }

  assert {
    condition = alltrue(flatten([
      for holder in concat(values(aws_iam_role_policy.function), values(aws_iam_policy.people)) : [
        for statement in jsondecode(holder.policy).Statement : [
          for action in statement.Action : !strcontains(action, "*") && (
            can(regex(":(Describe|List)|^lambda:Get", action)) || alltrue([
              # A star may stand for a group's ID, or for what is inside one named resource.
              for resource in statement.Resource : can(regex("pytorch-gpu-dev-[a-z]|event-bus/default$", resource))
            ])
          )
        ] if statement.Effect == "Allow"
      ]
    ]))
    error_message = "A policy allows a wildcard action, or an action on resources that are not ours."
  }

  assert {
    condition = [
      for statement in jsondecode(aws_iam_policy.people["user"].policy).Statement : [statement.Action, statement.Resource]
      if !alltrue([for action in statement.Action : can(regex(":(Get|Query|Scan)", action))])
    ] == [[["sqs:SendMessage"], ["arn:aws:sqs:us-east-2:123456789012:pytorch-gpu-dev-reservation-queue"]]]
    error_message = "Users may write only to the request queue."
  }

  assert {
    condition = flatten([
      for statement in jsondecode(aws_iam_policy.people["user"].policy).Statement : statement.Resource
      if contains(statement.Action, "s3:GetObject")
    ]) == ["arn:aws:s3:::pytorch-gpu-dev-listings-123456789012-us-east-2/*/$${aws:userid}/*"]
    error_message = "Users may read only their own disks' listings."
  }

  assert {
    condition = [
      for key, holder in aws_iam_role_policy.function : key if strcontains(holder.policy, "TerminateInstanceInAutoScalingGroup")
    ] == ["reservation-expiry"]
    error_message = "Only the sweep may terminate a node."
  }
}

run "data_is_protected_and_failures_are_retried_singly" {
  command = plan
  module { source = "./modules/control-plane" }

  assert {
    condition     = alltrue([for table in aws_dynamodb_table.this : table.deletion_protection_enabled && table.point_in_time_recovery[0].enabled])
    error_message = "Every table needs deletion protection and point-in-time recovery."
  }

  assert {
    condition     = alltrue([for mapping in aws_lambda_event_source_mapping.this : mapping.enabled && contains(mapping.function_response_types, "ReportBatchItemFailures")])
    error_message = "Every queue must report failures by message."
  }

  assert {
    condition = alltrue([
      for key, queue in local.triggers.queues :
      aws_sqs_queue.this[key].visibility_timeout_seconds >= 6 * aws_lambda_function.this[queue.function].timeout
    ])
    error_message = "AWS asks for a visibility timeout of six times the function's."
  }

  assert {
    condition     = keys(aws_lambda_function_recursion_config.this) == ["mig-reconciler", "reservation-processor"]
    error_message = "The functions that wake themselves must be allowed to."
  }
}

run "a_long_catalog_fits_the_rule_and_a_pause_stops_every_trigger" {
  command = plan
  module { source = "./modules/control-plane" }
  variables {
    physical_types = [for index in range(100) : "type${index}"]
    paused         = true
  }

  assert {
    condition     = jsondecode(aws_cloudwatch_event_rule.this["instances-changed"].event_pattern).detail.AutoScalingGroupName == [{ prefix = "pytorch-gpu-dev-gpu-nodes-" }]
    error_message = "Past the size limit of a pattern, the rule must match the prefix."
  }

  assert {
    condition = !anytrue(concat(
      [for mapping in aws_lambda_event_source_mapping.this : mapping.enabled],
      [for rule in aws_cloudwatch_event_rule.this : rule.state != "DISABLED"],
    ))
    error_message = "A trigger is on while paused."
  }
}
