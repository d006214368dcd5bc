variable "name" {
  description = "The name of the load balancer, and the start of every other name. At most 32 characters."
  type        = string
}

variable "options" {
  description = "What the operator chose. docs/deploy.md has the fields."
  type = object({
    internal      = optional(bool)
    hostname      = optional(string)
    port          = optional(number, 22)
    instance_type = optional(string, "t3.medium")
  })
}

variable "ssh_cidrs" {
  description = "Who can reach the gateway."
  type        = set(string)
}

variable "cluster" {
  description = "The cluster that the gateway's nodes join."
  type        = object({ name = string, version = string, vpc_id = string })
}

variable "subnets" {
  description = "The IDs of the public and the private subnets, by zone."
  type        = object({ public = map(list(string)), private = map(list(string)) })
}

variable "security_group_ids" {
  description = "The groups that let a node talk to the control plane and to other nodes."
  type        = list(string)
}

variable "box_security_group_id" {
  description = "The security group of the nodes that run boxes."
  type        = string
}

variable "box_namespace" {
  description = "Where boxes run. It is known only once the cluster has the gateway's rights."
  type        = string
}

variable "image_dir" {
  description = "Where `make package` left the gateway's image."
  type        = string
}

variable "alarm" {
  description = "Where the gateway's alarm goes, and whether it is on."
  type        = object({ topic_arn = string, enabled = bool })
}

variable "tags" {
  description = "For instances and root volumes, which the provider's default tags do not reach."
  type        = map(string)
}
