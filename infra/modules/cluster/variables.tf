variable "name" {
  description = "The cluster's name."
  type        = string
}

variable "kubernetes_version" {
  description = "The cluster's minor version."
  type        = string
}

variable "zones" {
  description = "Each gets a public and a private subnet."
  type        = list(string)
}

variable "vpc_cidr" {
  description = "The VPC's addresses."
  type        = string
}

variable "api_cidrs" {
  description = "Who can reach the Kubernetes API from outside the VPC."
  type        = list(string)
}
