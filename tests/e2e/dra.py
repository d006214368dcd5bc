"""Nodes of H100s as NVIDIA's DRA driver lists them, and other people's claims on them."""

from collections.abc import Iterable

from e2e.service import Service
from sandbox import Json, fleet
from sandbox.instance import NAMESPACE

DRIVER = "gpu.nvidia.com"
# For each profile, how many memory slices it takes, and where it can start.
PLACEMENTS = {
    "1g.10gb": (1, range(7)),
    "2g.20gb": (2, (0, 2, 4)),
    "3g.40gb": (4, (0, 4)),
    "4g.40gb": (4, (0,)),
}
BALANCED = (("2g.20gb", 0), ("1g.10gb", 2), ("1g.10gb", 3), ("3g.40gb", 4))


def name(card: int, profile: str, start: int) -> str:
    return f"gpu-{card}-mig-{profile.replace('.', '')}-{start}"


def _device(device_name: str, **attributes: str) -> Json:
    return {"name": device_name, "attributes": {k: {"string": v} for k, v in attributes.items()}}


def _ones(prefix: str, start: int, size: int) -> Json:
    return {f"{prefix}{index}": {"value": "1"} for index in range(start, start + size)}


def _object(kind: str, metadata: Json, spec: Json) -> Json:
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def _node(node: str, contents: list[Json]) -> list[Json]:
    pool = {"name": node, "generation": 1, "resourceSliceCount": len(contents)}
    common = {"driver": DRIVER, "nodeName": node, "pool": pool}
    slices = [
        _object("ResourceSlice", {"name": f"{node}-{index}"}, common | content)
        for index, content in enumerate(contents)
    ]
    return [fleet.node(node, "h100", gpus=0), *slices]


def _gpu(node: str, card: int) -> Json:
    return _device(f"gpu-{card}", type="gpu", uuid=f"GPU-{node}-{card}")


def _slice(node: str, card: int, profile: str, start: int, **more: str) -> Json:
    parent = f"GPU-{node}-{card}"
    return _device(
        name(card, profile, start), type="mig", profile=profile, parentUUID=parent, **more
    )


def static(node: str, *cards: Iterable[tuple[str, int]]) -> list[Json]:
    """Each card is listed beside its own slices, as driver v25.8 lists it."""
    devices = []
    for card, slices in enumerate(cards):
        devices.append(_gpu(node, card))
        devices += [
            _slice(node, card, profile, start, uuid=f"MIG-{node}-{card}-{start}")
            | {"capacity": _ones("memorySlice", start, PLACEMENTS[profile][0])}
            for profile, start in slices
        ]
    return _node(node, [{"devices": devices}])


def partitionable(node: str, cards: int) -> list[Json]:
    """Every placement is listed, in one ResourceSlice for each card."""

    def content(card: int) -> Json:
        counter_set = f"gpu-{card}-counter-set"

        def consuming(start: int, size: int) -> Json:
            counters = _ones("memory-slice-", start, size)
            return {"consumesCounters": [{"counterSet": counter_set, "counters": counters}]}

        slices = [
            _slice(node, card, profile, start) | consuming(start, size)
            for profile, (size, starts) in PLACEMENTS.items()
            for start in starts
        ]
        return {
            "sharedCounters": [{"name": counter_set, "counters": _ones("memory-slice-", 0, 8)}],
            "devices": [_gpu(node, card) | consuming(0, 8), *slices],
        }

    return _node(node, [content(card) for card in range(cards)])


def hold(service: Service, node: str, *devices: str) -> None:
    """Somebody else's claim, allocated these devices."""
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER, "count": len(devices)}}
    metadata = {"name": f"{node}-{devices[0]}", "namespace": "default"}
    service.kube.create(_object("ResourceClaim", metadata, {"devices": {"requests": [request]}}))
    results = [{"request": "gpu", "driver": DRIVER, "pool": node, "device": d} for d in devices]
    status = {"allocation": {"devices": {"results": results}}}
    service.kube.patch(
        "ResourceClaim", metadata["name"], {"status": status}, "default", status=True
    )


def allocated(service: Service, reservation_id: str) -> list[str]:
    """The devices that the scheduler gave a reservation."""
    return sorted(
        result["device"]
        for claim in service.kube.list("ResourceClaim", NAMESPACE)
        if claim["metadata"]["labels"]["gpuslice/reservation"] == reservation_id
        for result in claim["status"]["allocation"]["devices"]["results"]
    )
