"""Builds Nodes and Pods as an EKS cluster with NVIDIA's GPU Operator would report them."""

import itertools
from collections.abc import Mapping

import yaml

from . import ROOT, Json, aws
from .kube import read_manifests

GROUP_PREFIX = f"{aws.PREFIX}-gpu-nodes"
GROUP_LABEL = "gpuslice/group"
SKUS: dict[str, Json] = {
    sku["name"]: sku
    for sku in yaml.safe_load((ROOT / "shared/core/catalog.yaml").read_text())["skus"]
}
# GPU Feature Discovery's product name and memory in MiB.
PRODUCTS = {"h100": ("NVIDIA-H100-80GB-HBM3", 81559), "t4": ("Tesla-T4", 15360)}
ALL_BALANCED = {"1g.10gb": 16, "2g.20gb": 8, "3g.40gb": 8}
HUGEPAGES_MIB = 10256
DAEMON_SETS = read_manifests(ROOT / "tests/sandbox/cluster/daemons.yaml")

_addresses = itertools.count(10)


def node(
    name: str,
    gpu_type: str,
    *,
    gpus: int | None = None,
    slices: Mapping[str, int] | None = None,
    zone: str = aws.ZONES[0],
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
) -> Json:
    """A node of a physical SKU. It advertises all its GPUs whole, or none if it has `slices`."""
    sku, host = SKUS[gpu_type], next(_addresses)
    cards, efa_cards = sku["gpus_per_node"], sku.get("efa_cards", 0)
    arch = "arm64" if sku.get("arch") == "arm64" else "amd64"
    all_labels = {
        "GpuType": gpu_type,
        "kubernetes.io/hostname": name,
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": arch,
        "node.kubernetes.io/instance-type": sku["instance_type"],
        "topology.kubernetes.io/region": aws.REGION,
        "topology.kubernetes.io/zone": zone,
    }
    devices = {"pods": "110", "ephemeral-storage": "3800Gi"}
    if cards:
        all_labels |= _gpu_labels(gpu_type, cards, slices or {})
        devices["nvidia.com/gpu"] = str(gpus if gpus is not None else 0 if slices else cards)
        devices |= {f"nvidia.com/mig-{profile}": str(n) for profile, n in (slices or {}).items()}
    if efa_cards:
        devices |= {"vpc.amazonaws.com/efa": str(efa_cards), "hugepages-2Mi": f"{HUGEPAGES_MIB}Mi"}
    # The kernel keeps some memory, and the kubelet and huge pages take more.
    memory_mib = sku["memory_gib"] * 1024 * 97 // 100
    kept_mib = 1600 + (HUGEPAGES_MIB if efa_cards else 0)
    taints = [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": all_labels | dict(labels or {}),
            "annotations": dict(annotations or {}),
        },
        "spec": {"taints": taints if cards else []},
        "status": {
            "capacity": devices | {"cpu": str(sku["vcpus"]), "memory": f"{memory_mib}Mi"},
            "allocatable": devices
            | {
                "cpu": f"{sku['vcpus'] * 1000 - 70 - sku['vcpus'] * 5 // 2}m",
                "memory": f"{memory_mib - kept_mib}Mi",
            },
            "addresses": [
                {"type": "InternalIP", "address": f"10.0.{host // 250}.{host % 250 + 1}"},
                # A range that is set aside for documentation.
                {"type": "ExternalIP", "address": f"203.0.113.{host % 250 + 1}"},
            ],
        },
    }


def _gpu_labels(gpu_type: str, cards: int, slices: Mapping[str, int]) -> dict[str, str]:
    labels: dict[str, object] = {"gpu.present": "true", "gpu.count": cards, "mig.strategy": "mixed"}
    if gpu_type in PRODUCTS:
        labels["gpu.product"], labels["gpu.memory"] = PRODUCTS[gpu_type]
    if slices:
        layout = "all-balanced" if slices == ALL_BALANCED else "custom"
        labels |= {"mig.capable": "true", "mig.config": layout, "mig.config.state": "success"}
        labels |= {f"mig-{profile}.count": count for profile, count in slices.items()}
    return {f"nvidia.com/{key}": str(value) for key, value in labels.items()}


def pod(
    name: str,
    node_name: str,
    resources: Mapping[str, str | int],
    *,
    namespace: str = "default",
    in_init_container: bool = False,
) -> Json:
    """Somebody else's pod, already bound to a node."""
    limits = {"limits": {resource: str(amount) for resource, amount in resources.items()}}
    container = {"name": "main", "image": "example.invalid/job"}
    spec: Json = {"nodeName": node_name, "tolerations": [{"operator": "Exists"}]}
    if in_init_container:
        spec["initContainers"] = [container | {"name": "init", "resources": limits}]
        spec["containers"] = [container]
    else:
        spec["containers"] = [container | {"resources": limits}]
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def daemons(host: Json) -> list[Json]:
    """A node's pods of the DaemonSets in cluster/daemons.yaml, whose controller does not run."""
    name, labels, pods = host["metadata"]["name"], host["metadata"]["labels"], []
    for daemon in DAEMON_SETS:
        metadata, spec = daemon["metadata"], daemon["spec"]["template"]["spec"]
        if spec.get("nodeSelector", {}).items() <= labels.items():
            needs = spec["containers"][0]["resources"]["limits"]
            made = pod(f"{metadata['name']}-{name}", name, needs, namespace=metadata["namespace"])
            owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": metadata["name"]}
            made["metadata"]["ownerReferences"] = [owner | {"controller": True}]
            pods.append(made)
    return pods


def default() -> list[Json]:
    def member(group: str) -> dict[str, str]:
        return {GROUP_LABEL: f"{GROUP_PREFIX}-{group}"}

    nodes = [
        node("h100-1", "h100", labels=member("h100-cr0")),
        node("h100-2", "h100", labels=member("h100-cr0")),
        node("h100-mig", "h100", slices=ALL_BALANCED, zone=aws.ZONES[1], labels=member("h100-cr1")),
        node("t4-1", "t4", labels=member("t4")),
        node("t4-2", "t4", zone=aws.ZONES[1], labels=member("t4")),
        node("cpu-1", "cpu-x86", labels=member("cpu-x86")),
    ]
    return [*nodes, *(daemon for host in nodes for daemon in daemons(host))]
