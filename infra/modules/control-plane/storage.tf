locals {
  table_keys = {
    for name, table in local.tables : name => toset(compact(flatten([
      for keyed in concat([table], values(try(table.indexes, {}))) : [keyed.hash_key, try(keyed.range_key, null)]
    ])))
  }
}

resource "aws_dynamodb_table" "this" {
  for_each = local.tables

  name                        = "${var.prefix}-${each.key}"
  billing_mode                = "PAY_PER_REQUEST"
  hash_key                    = each.value.hash_key
  range_key                   = try(each.value.range_key, null)
  deletion_protection_enabled = true

  point_in_time_recovery {
    enabled = true
  }

  dynamic "attribute" {
    for_each = local.table_keys[each.key]
    content {
      name = attribute.value
      type = "S"
    }
  }

  dynamic "global_secondary_index" {
    for_each = try(each.value.indexes, {})
    iterator = index
    content {
      name            = index.key
      projection_type = "ALL"

      dynamic "key_schema" {
        for_each = { for type, field in { HASH = "hash_key", RANGE = "range_key" } : type => index.value[field] if can(index.value[field]) }
        content {
          attribute_name = key_schema.value
          key_type       = key_schema.key
        }
      }
    }
  }

  dynamic "ttl" {
    for_each = try([each.value.ttl_attribute], [])
    content {
      attribute_name = ttl.value
      enabled        = true
    }
  }

  # An imported table has no deletion protection until the first apply has run.
  lifecycle {
    prevent_destroy = true
  }
}

# What `gpu-dev disk list-content` shows. New buckets are private and encrypted.
resource "aws_s3_bucket" "disk_contents" {
  bucket = local.bucket
}
