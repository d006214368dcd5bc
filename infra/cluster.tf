# The cluster and its subnets, described in one way whether they are new or were there.

module "new_cluster" {
  source = "./modules/cluster"
  count  = var.new_cluster == null ? 0 : 1

  name               = var.cluster_name
  kubernetes_version = try(var.new_cluster.kubernetes_version, null)
  zones              = var.new_cluster.zones
  vpc_cidr           = try(var.new_cluster.vpc_cidr, null)
  api_cidrs          = try(var.new_cluster.api_cidrs, null)
}

data "aws_eks_cluster" "existing" {
  count = var.new_cluster == null ? 1 : 0

  name = var.cluster_name

  lifecycle {
    postcondition {
      condition     = try(self.access_config[0].authentication_mode, "CONFIG_MAP") != "CONFIG_MAP"
      error_message = "The cluster has no access entries. Run: aws eks update-cluster-config --name ${var.cluster_name} --access-config authenticationMode=API_AND_CONFIG_MAP"
    }
    postcondition {
      condition     = self.kubernetes_network_config[0].ip_family == "ipv4"
      error_message = "gpuslice needs an IPv4 cluster. Use another, or set new_cluster."
    }
    postcondition {
      condition = (
        (self.vpc_config[0].endpoint_public_access && contains(self.vpc_config[0].public_access_cidrs, "0.0.0.0/0"))
        || (self.vpc_config[0].endpoint_private_access && length(var.private_subnet_ids) > 0)
      )
      error_message = "The cluster's API is closed to the internet, so the functions must run in its VPC. Turn on its private endpoint, and set private_subnet_ids."
    }
  }
}

data "aws_subnet" "existing" {
  for_each = setunion(var.public_subnet_ids, var.private_subnet_ids)

  id = each.key
}

locals {
  eks = try(module.new_cluster[0].cluster, data.aws_eks_cluster.existing[0])

  cluster = {
    name         = local.eks.name
    version      = local.eks.version
    endpoint     = local.eks.endpoint
    ca           = local.eks.certificate_authority[0].data
    service_cidr = local.eks.kubernetes_network_config[0].service_ipv4_cidr
    vpc_id       = local.eks.vpc_config[0].vpc_id
  }
  cluster_security_group_id = local.eks.vpc_config[0].cluster_security_group_id
  node_security_group_ids   = concat([local.cluster_security_group_id], var.node_security_group_ids)

  subnets = var.new_cluster != null ? module.new_cluster[0].subnets : {
    for kind, ids in { public = var.public_subnet_ids, private = var.private_subnet_ids } :
    kind => { for id in ids : data.aws_subnet.existing[id].availability_zone => id... }
  }

  # Lambda has no fixed addresses, so outside the VPC it reaches only an API that is open to all.
  api_is_open = var.new_cluster != null ? module.new_cluster[0].api_is_open : (
    local.eks.vpc_config[0].endpoint_public_access && contains(local.eks.vpc_config[0].public_access_cidrs, "0.0.0.0/0")
  )
}
