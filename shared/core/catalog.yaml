# What can be reserved. The functions and OpenTofu both read this file; see docs/catalog.md.
skus:
  - {name: t4, instance_type: g4dn.12xlarge, gpus_per_node: 4, vcpus: 48, memory_gib: 192, efa_cards: 0}
  - {name: t4-small, instance_type: g4dn.2xlarge, gpus_per_node: 1, vcpus: 8, memory_gib: 32, efa_cards: 0}
  - {name: l4, instance_type: g6.12xlarge, gpus_per_node: 4, vcpus: 48, memory_gib: 192, efa_cards: 1}
  - {name: a10g, instance_type: g5.12xlarge, gpus_per_node: 4, vcpus: 48, memory_gib: 192, efa_cards: 1}

  - {name: rtxpro6000, instance_type: g7e.24xlarge, gpus_per_node: 4, vcpus: 96, memory_gib: 1024, efa_cards: 2, gpu_model: rtx-pro-6000-96gb}
  - {name: a100, instance_type: p4d.24xlarge, gpus_per_node: 8, vcpus: 96, memory_gib: 1152, efa_cards: 4, gpu_model: a100-40gb}
  - {name: h100, instance_type: p5.48xlarge, gpus_per_node: 8, vcpus: 192, memory_gib: 2048, efa_cards: 32, gpu_model: h100-80gb}
  - {name: h200, instance_type: p5e.48xlarge, gpus_per_node: 8, vcpus: 192, memory_gib: 2048, efa_cards: 32, gpu_model: h200-141gb}
  - {name: b200, instance_type: p6-b200.48xlarge, gpus_per_node: 8, vcpus: 192, memory_gib: 2048, efa_cards: 8, gpu_model: b200-180gb}
  - {name: b300, instance_type: p6-b300.48xlarge, gpus_per_node: 8, vcpus: 192, memory_gib: 2048, efa_cards: 8, gpu_model: b300-269gb}

  - {name: h100-mig-1g, backing: h100, profile: 1g.10gb, max_per_node: 16}
  - {name: h100-mig-2g, backing: h100, profile: 2g.20gb, max_per_node: 8}
  - {name: h100-mig-3g, backing: h100, profile: 3g.40gb, max_per_node: 8}
  - {name: b200-mig-1g, backing: b200, profile: 1g.23gb, max_per_node: 4}
  - {name: b200-mig-2g, backing: b200, profile: 2g.45gb, max_per_node: 2}
  - {name: b200-mig-3g, backing: b200, profile: 3g.90gb, max_per_node: 2}

  - {name: cpu-x86, instance_type: c7i.8xlarge, gpus_per_node: 0, vcpus: 32, memory_gib: 64, efa_cards: 0, slots: 3}
  - {name: cpu-arm, instance_type: c7g.8xlarge, gpus_per_node: 0, vcpus: 32, memory_gib: 64, efa_cards: 0, slots: 3, arch: arm64}
  - {name: cpu-spot, instance_type: c6id.2xlarge, gpus_per_node: 0, vcpus: 8, memory_gib: 16, efa_cards: 0, slots: 1}
