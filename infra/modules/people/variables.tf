variable "user_roles" {
  description = "Roles whose session name is the user."
  type        = set(string)
}

variable "iam_users" {
  description = "IAM users, who act under their own names."
  type        = set(string)
}

variable "delegate_roles" {
  description = "Roles that may send requests for any user."
  type        = set(string)
}

variable "operator_roles" {
  description = "Roles that run the gpuslice command. They are delegates too."
  type        = set(string)
}

variable "policy_arns" {
  description = "The policies for a user and for an operator."
  type        = map(string)
}
