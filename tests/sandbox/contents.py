"""Puts objects into the cluster, with the Auto Scaling groups of its nodes, and clears it."""

import contextlib
from collections.abc import Iterable

from . import Json, SandboxError, aws
from .fleet import GROUP_LABEL
from .kube import Kube, is_ready


def _nodes(objects: Iterable[Json]) -> list[Json]:
    return [item for item in objects if item["kind"] == "Node"]


def create_groups(cloud: aws.Aws, objects: Iterable[Json]) -> None:
    """Makes a group for each group label on the Nodes, and gives each of those its instance."""
    groups: dict[str, list[Json]] = {}
    for node in _nodes(objects):
        if group := node["metadata"].get("labels", {}).get(GROUP_LABEL):
            groups.setdefault(group, []).append(node)
    for group, members in groups.items():
        labels = members[0]["metadata"]["labels"]
        zone = labels.get("topology.kubernetes.io/zone", aws.ZONES[0])
        instances = cloud.create_group(group, labels.get("GpuType", ""), len(members))
        for node, instance in zip(members, instances, strict=True):
            node.setdefault("spec", {}).setdefault("providerID", f"aws:///{zone}/{instance}")


def create_objects(kube: Kube, objects: Iterable[Json]) -> None:
    for item in objects:
        _identify_owners(kube, item["metadata"])
        item["metadata"].pop("resourceVersion", None)  # as `kubectl get -o yaml` leaves it
        (kube.apply if item["kind"] == "Namespace" else kube.create)(item)


def _identify_owners(kube: Kube, metadata: Json) -> None:
    """Fills in the UIDs of owners given by name, since only the API server knows them."""
    namespace = metadata.get("namespace", "default")
    for owner in metadata.get("ownerReferences", []):
        if "uid" not in owner and (found := kube.get(owner["kind"], owner["name"], namespace)):
            owner["uid"] = found["metadata"]["uid"]


def nodes_are_ready(kube: Kube, objects: Iterable[Json]) -> bool:
    """The stand-in kubelet leaves alone a node that is steered or brings its own conditions."""

    def is_left_alone(node: Json) -> bool:
        marks = (node["metadata"].get(kind) or {} for kind in ("labels", "annotations"))
        is_steered = any("sandbox.gpuslice/kubelet" in found for found in marks)
        return is_steered or bool(node.get("status", {}).get("conditions"))

    ready = {node["metadata"]["name"] for node in kube.list("Node") if is_ready(node)}
    return all(node["metadata"]["name"] in ready or is_left_alone(node) for node in _nodes(objects))


def delete_all(kube: Kube, box_namespace: str) -> bool:
    """Deletes what tests and functions make, and returns whether there was any."""
    # Users before what they use. No namespace stands for all of them.
    disposable = [
        ("", ("Pod", "ResourceClaim", "PersistentVolumeClaim", "VolumeSnapshot")),
        (box_namespace, ("Service", "Secret", "ConfigMap", "NetworkPolicy", "ResourceQuota")),
        ("gpu-operator", ("ConfigMap",)),
        ("", ("VolumeAttachment", "PersistentVolume", "VolumeSnapshotContent")),
        ("", ("ResourceSlice", "CSINode", "Node")),
    ]
    counts = [_delete(kube, kind, namespace) for namespace, kinds in disposable for kind in kinds]
    return any(counts)


def _delete(kube: Kube, kind: str, only_namespace: str) -> int:
    found = [item["metadata"] for item in kube.list(kind, only_namespace)]
    for namespace in {metadata.get("namespace", "") for metadata in found}:
        kube.delete(kind, namespace=namespace, at_once=True)
    for metadata in found:
        if metadata.get("finalizers"):
            name, namespace = metadata["name"], metadata.get("namespace", "")
            with contextlib.suppress(SandboxError):  # it went by itself
                kube.patch(kind, name, {"metadata": {"finalizers": None}}, namespace)
    return len(found)
