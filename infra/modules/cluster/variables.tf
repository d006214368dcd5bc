variable "name" {
  description = "The cluster's name."
  type        = string
}

variable "kubernetes_version" {
  description = "The cluster's minor version. By default EKS picks a recent one."
  type        = string
  default     = null
}

variable "zones" {
  description = "Each gets a public and a private subnet."
  type        = list(string)
}

variable "vpc_cidr" {
  description = "The VPC's addresses."
  type        = string
  default     = "10.42.0.0/16"
  nullable    = false
}

variable "api_cidrs" {
  description = "Who can reach the Kubernetes API from outside the VPC."
  type        = list(string)
  default     = ["0.0.0.0/0"]
  nullable    = false
}
