# Turns names of roles and users into the IDs that SQS reports as a message's sender, and gives
# each the policy for its part.

locals {
  policy_of = merge(
    { for name in setunion(var.user_roles, var.delegate_roles) : name => "user" },
    { for name in var.operator_roles : name => "operator" },
  )

  trusted = {
    GPUSLICE_USER_ROLES = join(",", [for name in var.user_roles : data.aws_iam_role.this[name].unique_id])
    GPUSLICE_IAM_USERS  = join(",", [for name, user in data.aws_iam_user.this : "${user.user_id}=${name}"])
    GPUSLICE_DELEGATES  = join(",", [for name in setunion(var.delegate_roles, var.operator_roles) : data.aws_iam_role.this[name].unique_id])
  }
}

data "aws_iam_role" "this" {
  for_each = local.policy_of

  name = each.key
}

data "aws_iam_user" "this" {
  for_each = var.iam_users

  user_name = each.key
}

# IAM Identity Center owns its roles: their permission set must name the policy.
resource "aws_iam_role_policy_attachment" "this" {
  for_each = { for name, policy in local.policy_of : name => policy if !startswith(name, "AWSReservedSSO_") }

  role       = data.aws_iam_role.this[each.key].name
  policy_arn = var.policy_arns[each.value]
}

resource "aws_iam_user_policy_attachment" "this" {
  for_each = var.iam_users

  user       = data.aws_iam_user.this[each.key].user_name
  policy_arn = var.policy_arns["user"]
}
