# gpu-dev's tables and queues, taken over with their contents.

data "aws_caller_identity" "this" {}

locals {
  queue_url_prefix = "https://sqs.${var.region}.amazonaws.com/${data.aws_caller_identity.this.account_id}/${var.prefix}"
}

import {
  for_each = setintersection(var.import_existing, ["reservations", "disks", "gpu-availability"])
  to       = module.control_plane.aws_dynamodb_table.this[each.key]
  id       = "${var.prefix}-${each.key}"
}

import {
  for_each = setintersection(var.import_existing, ["reservation-queue"])
  to       = module.control_plane.aws_sqs_queue.this[each.key]
  id       = "${local.queue_url_prefix}-${each.key}"
}

import {
  for_each = setintersection(var.import_existing, ["reservation-dlq"])
  to       = module.control_plane.aws_sqs_queue.dead_letters[each.key]
  id       = "${local.queue_url_prefix}-${each.key}"
}
