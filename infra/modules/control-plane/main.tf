# The tables, queues, functions and triggers, as infra/schema describes them.

data "aws_caller_identity" "this" {}
data "aws_partition" "this" {}
data "aws_region" "this" {}

locals {
  tables   = jsondecode(file("${path.module}/../../schema/tables.json"))
  triggers = jsondecode(file("${path.module}/../../schema/triggers.json"))

  functions          = local.triggers.functions
  dead_letter_queues = toset([for queue in local.triggers.queues : queue.dead_letters])
  request_queue      = "reservation-queue"

  account   = data.aws_caller_identity.this.account_id
  partition = data.aws_partition.this.partition
  region    = data.aws_region.this.region

  # Spelt out, so that the first plan already shows every policy in full.
  arn        = "arn:${local.partition}:%s:${local.region}:${local.account}:%s"
  bucket     = "${var.prefix}-listings-${local.account}-${local.region}"
  bucket_arn = "arn:${local.partition}:s3:::${local.bucket}"
  table_arns = { for key in keys(local.tables) : key => format(local.arn, "dynamodb", "table/${var.prefix}-${key}") }
  queue_arns = {
    for key in setunion(keys(local.triggers.queues), local.dead_letter_queues) :
    key => format(local.arn, "sqs", "${var.prefix}-${key}")
  }
  function_names = { for key in keys(local.functions) : key => "${var.function_prefix}-${key}" }
  role_arns      = { for key, name in local.function_names : key => "arn:${local.partition}:iam::${local.account}:role/${name}" }
}
