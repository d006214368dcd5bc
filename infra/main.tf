locals {
  function_prefix = coalesce(var.function_prefix, var.prefix)
  group_prefix    = coalesce(var.group_prefix, "${var.prefix}-gpu-nodes")

  catalog_file = coalesce(var.catalog_file, "${path.module}/../shared/core/catalog.yaml")
  skus         = { for sku in yamldecode(file(local.catalog_file)).skus : sku.name => sku }

  # IDs in var.settings, such as those of another account's role, are trusted as well.
  trusted = { for name, ids in module.people.settings : name => join(",", compact([ids, lookup(var.settings, name, "")])) }

  settings = merge(local.trusted, module.cluster_setup.settings, module.gateway.settings, {
    GPUSLICE_EKS_CLUSTER  = local.cluster.name
    GPUSLICE_EKS_ENDPOINT = local.cluster.endpoint
    GPUSLICE_EKS_CA       = local.cluster.ca
    GPUSLICE_IMAGE        = coalesce(var.image, local.own_image)
    # Every zip has both, so a setting never names a file that has not been shipped yet.
    GPUSLICE_CATALOG     = "catalog.yaml"
    GPUSLICE_POD_OVERLAY = "pod-overlay.yaml"
  })
}

module "control_plane" {
  source = "./modules/control-plane"

  prefix             = var.prefix
  function_prefix    = local.function_prefix
  group_prefix       = local.group_prefix
  physical_types     = [for name, sku in local.skus : name if can(sku.instance_type)]
  package_dir        = var.package_dir
  settings           = merge(var.settings, local.settings)
  operator_arns      = values(module.people.operator_arns)
  paused             = var.paused == true
  log_retention_days = var.log_retention_days
  alarm_emails       = var.alarm_emails

  network = {
    subnet_ids         = local.api_is_open ? [] : flatten(values(local.subnets.private))
    security_group_ids = [local.cluster_security_group_id]
  }
}

module "people" {
  source = "./modules/people"

  user_roles     = var.user_roles
  iam_users      = var.iam_users
  delegate_roles = var.delegate_roles
  operator_roles = setunion(var.operator_roles, var.cluster_admin_roles)
  policy_arns    = module.control_plane.policy_arns
}

module "mig_presets" {
  source = "./modules/mig-presets"
}

module "cluster_setup" {
  source = "./modules/cluster-setup"

  name                   = local.function_prefix
  cluster_name           = local.cluster.name
  own_cluster            = var.new_cluster != null
  already_installed      = var.already_installed
  namespace              = var.namespace
  gpu_operator_namespace = var.gpu_operator_namespace
  mig_configs            = module.mig_presets.configs
  allow_mig_reboot       = var.allow_mig_reboot
  efa_instance_types     = module.node_groups.efa_instance_types
  file_systems           = module.shared_storage[*].file_system_id

  principals = merge(
    { for function, arn in module.control_plane.role_arns : "function/${function}" => { arn = arn, group = function } },
    {
      for role in setsubtract(var.operator_roles, var.cluster_admin_roles) :
      "operator/${role}" => { arn = module.people.operator_arns[role], group = "operator" }
    },
  )
}

module "node_groups" {
  source = "./modules/node-groups"

  name               = local.function_prefix
  group_prefix       = local.group_prefix
  skus               = local.skus
  groups             = var.node_groups
  mig_presets        = module.mig_presets.models
  allow_mig_reboot   = var.allow_mig_reboot
  cluster            = local.cluster
  subnets            = local.subnets
  security_group_ids = local.node_security_group_ids
  tags               = var.tags
}

module "gateway" {
  source = "./modules/gateway"

  name                  = "${local.function_prefix}-gateway"
  options               = var.gateway
  ssh_cidrs             = var.ssh_cidrs
  cluster               = local.cluster
  subnets               = local.subnets
  security_group_ids    = local.node_security_group_ids
  box_security_group_id = module.node_groups.security_group_id
  box_namespace         = module.cluster_setup.settings.GPUSLICE_NAMESPACE
  image_dir             = "${var.package_dir}/gateway"
  alarm                 = { topic_arn = module.control_plane.alarm_topic_arn, enabled = var.paused != true }
  tags                  = var.tags
}

module "shared_storage" {
  source = "./modules/shared-storage"
  count  = var.shared_storage ? 1 : 0

  name       = "${local.function_prefix}-shared"
  vpc_id     = local.cluster.vpc_id
  subnet_ids = { for zone, ids in merge(local.subnets.public, local.subnets.private) : zone => ids[0] }
  nodes      = { role_arn = module.node_groups.role_arn, security_group_id = module.node_groups.security_group_id }
}
