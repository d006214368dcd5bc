variable "name" {
  description = "Starts the name of the add-ons' roles."
  type        = string
}

variable "cluster_name" {
  description = "The EKS cluster."
  type        = string
}

variable "own_cluster" {
  description = "Whether this deployment made the cluster, and so may take over its default add-ons."
  type        = bool
}

variable "already_installed" {
  description = "Components to leave to the cluster's owner."
  type        = set(string)
}

variable "principals" {
  description = "Who gets an access entry: a role, and its group's name after gpuslice:."
  type        = map(object({ arn = string, group = string }))
}

variable "namespace" {
  description = "Where boxes run."
  type        = string
}

variable "gpu_operator_namespace" {
  description = "Where the GPU Operator runs."
  type        = string
}

variable "mig_configs" {
  description = "The layouts that mig-manager knows at first, as its mig-configs."
  type        = any
}

variable "allow_mig_reboot" {
  description = "Whether mig-manager may reboot a node."
  type        = bool
}

variable "efa_instance_types" {
  description = "The instance types that need the EFA device plugin."
  type        = set(string)
}

variable "file_systems" {
  description = "The EFS file system behind /shared-personal, or none."
  type        = list(string)
}
