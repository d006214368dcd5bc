# The layouts that a node can boot with, from the geometry that the functions use.

terraform {
  required_version = ">= 1.11"
}

locals {
  geometry = yamldecode(file("${path.module}/../../../shared/core/src/geometry/models.yaml"))
  models   = { for model in local.geometry.models : model.name => model }

  # Without the variants, such as 1g.10gb+me.
  profiles = {
    for name, model in local.models : name => {
      for profile, shape in model.profiles : profile => local.geometry.shapes[shape] if endswith(profile, "gb")
    }
  }

  # NVIDIA's all-balanced: two of the narrowest 1g, a 2g and, where there is one, a 3g.
  balanced = {
    for name, profiles in local.profiles : name => {
      for profile, shape in profiles : profile => shape.compute == 1 ? 2 : 1
      if shape.compute <= 3 && (shape.compute > 1 || shape.size == min(values(profiles)[*].size...))
    }
  }

  entries = flatten([
    for name, model in local.models : [
      { preset = "all-balanced", model = name, devices = "all", slices = local.balanced[name] },
      [
        for profile, shape in local.profiles[name] :
        { preset = "all-${profile}", model = name, devices = "all", slices = { (profile) = length(shape.starts) } }
      ],
      # EC2's nodes of seven-slice GPUs have eight of them.
      [
        for part in [{ devices = range(6), slices = null }, { devices = [6, 7], slices = local.balanced[name] }] :
        merge(part, { preset = "six-whole-two-balanced", model = name }) if max(values(local.profiles[name])[*].compute...) == 7
      ],
    ]
  ])
}

output "configs" {
  description = "mig-manager's mig-configs. The GPU Operator labels every other node all-disabled."
  value = merge(
    { all-disabled = [{ devices = "all", mig-enabled = false }] },
    {
      for entry in local.entries : entry.preset => merge(
        { device-filter = local.models[entry.model].pci_ids, devices = entry.devices, mig-enabled = entry.slices != null },
        entry.slices == null ? {} : { mig-devices = entry.slices },
      )...
    },
  )
}

output "models" {
  description = "For each GPU model, its presets, and whether turning MIG on resets the GPU."
  value = {
    for name, model in local.models : name => {
      names  = distinct(concat(["all-disabled"], [for entry in local.entries : entry.preset if entry.model == name]))
      resets = try(model.mode_change_resets, false)
    }
  }
}
