# Who may do what in AWS: each function, users and operators.

locals {
  all_tables = keys(local.tables)
  all_queues = keys(local.queue_arns)

  groups_arn = format(local.arn, "autoscaling", "autoScalingGroup:*:autoScalingGroupName/${var.group_prefix}-*")
  see_groups = ["autoscaling:DescribeAutoScalingGroups", "autoscaling:DescribeScalingActivities"]

  grants = {
    availability-updater = {
      read  = ["ledger", "gpu-availability"]
      write = ["gpu-availability"]
      see   = ["autoscaling:DescribeAutoScalingGroups"]
    }
    reservation-processor = {
      read    = local.all_tables
      write   = ["ledger", "reservations", "disks"]
      send    = ["internal-queue", "reconciler-queue"]
      publish = true
      see     = local.see_groups
      scale   = ["autoscaling:SetDesiredCapacity"]
      files   = ["s3:PutObject", "s3:DeleteObject"]
    }
    reservation-expiry = {
      read    = local.all_tables
      write   = ["ledger", "reservations", "disks"]
      send    = ["internal-queue", "reconciler-queue"]
      peek    = ["reservation-dlq"]
      publish = true
      see     = local.see_groups
      scale   = ["autoscaling:SetDesiredCapacity"]
      retire  = ["autoscaling:TerminateInstanceInAutoScalingGroup"]
      files   = ["s3:PutObject", "s3:DeleteObject"]
    }
    mig-reconciler = {
      read    = ["ledger"]
      write   = ["ledger", "reservations"] # Any commit of a ledger brings its rows up to date.
      send    = ["internal-queue", "reconciler-queue"]
      publish = true
    }
    user = {
      read    = ["reservations", "disks", "gpu-availability"]
      send    = [local.request_queue]
      inspect = [local.request_queue]
      files   = ["s3:GetObject"]
    }
    operator = {
      read    = local.all_tables
      write   = local.all_tables
      send    = keys(local.triggers.queues)
      inspect = local.all_queues
      peek    = local.dead_letter_queues # By hand, after an alarm.
      publish = true
      # `gpuslice doctor` and `adopt` look at our triggers, and at gpu-dev's.
      see   = ["lambda:ListEventSourceMappings", "events:ListRules", "events:ListTargetsByRule"]
      files = ["s3:GetObject"]
    }
  }

  # Every statement that a principal could have; one with no action or no resource is left out.
  candidates = {
    for who, grant in local.grants : who => {
      ReadTables = {
        Action   = ["dynamodb:GetItem", "dynamodb:Query", "dynamodb:Scan"]
        Resource = [for table in grant.read : local.table_arns[table]]
      }
      # An index lags, so only people read one.
      ReadIndexes = {
        Action   = can(local.functions[who]) ? [] : ["dynamodb:Query", "dynamodb:Scan"]
        Resource = ["${local.table_arns["reservations"]}/index/*"]
      }
      # A transaction has no action of its own: each of its items needs one of these.
      WriteTables = {
        Action   = ["dynamodb:PutItem", "dynamodb:UpdateItem", "dynamodb:DeleteItem", "dynamodb:ConditionCheckItem"]
        Resource = [for table in try(grant.write, []) : local.table_arns[table]]
      }
      ConsumeQueues = {
        Action   = ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]
        Resource = [for key, queue in local.triggers.queues : local.queue_arns[key] if queue.function == who]
      }
      SendMessages = {
        Action   = ["sqs:SendMessage"]
        Resource = [for queue in try(grant.send, []) : local.queue_arns[queue]]
      }
      InspectQueues = {
        Action   = ["sqs:GetQueueUrl", "sqs:GetQueueAttributes"]
        Resource = [for queue in try(grant.inspect, []) : local.queue_arns[queue]]
      }
      ReadDeadLetters = {
        Action   = ["sqs:ReceiveMessage"]
        Resource = [for queue in try(grant.peek, []) : local.queue_arns[queue]]
      }
      PublishEvents = {
        Action    = try(grant.publish, false) ? ["events:PutEvents"] : []
        Resource  = [format(local.arn, "events", "event-bus/default")]
        Condition = { "ForAllValues:StringEquals" = { "events:source" = ["gpuslice"] } }
      }
      ListAccountWide = {
        Action   = try(grant.see, [])
        Resource = ["*"]
      }
      ScaleOptedInGroups = {
        Action    = try(grant.scale, [])
        Resource  = [local.groups_arn]
        Condition = { StringEquals = { "aws:ResourceTag/gpuslice/scaling" = "on-demand" } }
      }
      # A fixed group loses a node only after its size has been lowered.
      RetireNodes = {
        Action    = try(grant.retire, [])
        Resource  = [local.groups_arn]
        Condition = { StringEquals = { "aws:ResourceTag/gpuslice/scaling" = ["on-demand", "fixed"] } }
      }
      InspectFunctions = {
        Action   = who == "operator" ? ["lambda:GetFunctionConfiguration", "lambda:ListFunctionUrlConfigs"] : []
        Resource = distinct([for prefix in [var.prefix, var.function_prefix] : format(local.arn, "lambda", "function:${prefix}-*")])
      }
      # A listing's key names each identity of its owner.
      DiskListings = {
        Action   = try(grant.files, [])
        Resource = [who == "user" ? "${local.bucket_arn}/*/$${aws:userid}/*" : "${local.bucket_arn}/*"]
      }
      WriteLogs = {
        Action   = ["logs:CreateLogStream", "logs:PutLogEvents"]
        Resource = try([format(local.arn, "logs", "log-group:/aws/lambda/${local.function_names[who]}:*")], [])
      }
      # Lambda needs these of a role in a VPC. The condition keeps them from the function's code.
      KeepNetworkInterfacesFromCode = {
        Effect    = "Deny"
        Action    = local.in_vpc && can(local.functions[who]) ? ["ec2:*"] : []
        Resource  = ["*"]
        Condition = { ArnLike = { "lambda:SourceFunctionArn" = format(local.arn, "lambda", "function:*") } }
      }
    }
  }

  policies = {
    for who, candidates in local.candidates : who => jsonencode({
      Version = "2012-10-17"
      Statement = [
        for sid, statement in candidates : merge({ Sid = sid, Effect = "Allow" }, statement)
        if length(statement.Action) > 0 && length(statement.Resource) > 0
      ]
    })
  }

  in_vpc = length(var.network.subnet_ids) > 0
}

resource "aws_iam_role" "function" {
  for_each = local.function_names

  name = each.value
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "lambda.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "function" {
  for_each = local.functions

  name   = "gpuslice"
  role   = aws_iam_role.function[each.key].name
  policy = local.policies[each.key]
}

resource "aws_iam_role_policy_attachment" "vpc" {
  for_each = local.in_vpc ? local.function_names : {}

  role       = aws_iam_role.function[each.key].name
  policy_arn = "arn:${local.partition}:iam::aws:policy/service-role/AWSLambdaVPCAccessExecutionRole"
}

resource "aws_iam_policy" "people" {
  for_each = toset(["user", "operator"])

  name   = "${var.function_prefix}-${each.key}"
  policy = local.policies[each.key]
}
