variable "prefix" {
  description = "Starts the name of every table and queue."
  type        = string
}

variable "function_prefix" {
  description = "Starts the name of every function, role, rule and alarm."
  type        = string
}

variable "group_prefix" {
  description = "Starts the name of every Auto Scaling group."
  type        = string
}

variable "physical_types" {
  description = "The catalog's SKUs that have nodes of their own."
  type        = list(string)
}

variable "package_dir" {
  description = "Holds <function>/bootstrap.zip, which is read only when a function is created."
  type        = string
}

variable "settings" {
  description = "The functions' environment variables, beyond those that name this module's resources."
  type        = map(string)
}

variable "network" {
  description = "Where the functions run. With no subnet they run outside any VPC."
  type        = object({ subnet_ids = list(string), security_group_ids = list(string) })
}

variable "operator_arns" {
  description = "The roles that may write to the internal queues, as the functions do."
  type        = list(string)
}

variable "paused" {
  description = "Turns every trigger and alarm off."
  type        = bool
}

variable "log_retention_days" {
  description = "How long the functions' logs are kept."
  type        = number
}

variable "alarm_emails" {
  description = "Who is told of alarms."
  type        = set(string)
}
