"""Every way of advertising GPUs, through the real scheduler."""

import json

import pytest
import yaml

from e2e import dra
from sandbox import ROOT, fleet

SKUS = ("h100", "h100-mig-3g", "h100-mig-2g", "h100-mig-1g")


def free(service):
    table = service.refresh()
    return [table[sku]["available_gpus"] for sku in SKUS]


def planned(service, reservation_id):
    """The picks in the ledger, as (card, first memory slice)."""
    item = next(i for i in service.scan("ledger") if i["item"] == f"r#{reservation_id[:8]}")
    picks = json.loads(item["body"])["reservation"]["state"]["active"]["placement"]["grant"]
    return sorted(
        (int(pick["card"][-1]), (pick["footprint"] & -pick["footprint"]).bit_length() - 1)
        for pick in picks["picked"]
    )


def gpu_limits(service, reservation_id):
    resources = service.pod(reservation_id)["spec"]["containers"][0]["resources"]
    limits = {key: n for key, n in resources["limits"].items() if key.startswith("nvidia.com/")}
    assert limits.items() <= resources["requests"].items()
    return limits


def catalog_with(tmp_path, **changes):
    catalog = yaml.safe_load((ROOT / "shared/core/catalog.yaml").read_text())
    next(sku for sku in catalog["skus"] if sku["name"] == "h100-mig-1g").update(changes)
    (tmp_path / "catalog.yaml").write_text(yaml.safe_dump(catalog))
    return {"GPUSLICE_CATALOG": str(tmp_path / "catalog.yaml")}


def test_single_strategy_sells_slices_under_the_gpu_resource(service):
    labels = {
        "nvidia.com/mig.strategy": "single",
        "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb",
        "nvidia.com/gpu.count": "56",
    }
    service.start(fleet.node("a", "h100", gpus=56, labels=labels))
    assert free(service) == [0, 0, 0, 56]

    reservation = service.reserve("h100-mig-1g", 2)

    assert gpu_limits(service, reservation) == {"nvidia.com/gpu": "2"}
    assert free(service) == [0, 0, 0, 54]


def test_an_override_is_used_for_counts_requests_and_limits(service, tmp_path):
    node = fleet.node("a", "h100", gpus=6)
    for resources in ("capacity", "allocatable"):
        node["status"][resources]["nvidia.com/small"] = "14"
    service.start(node, settings=catalog_with(tmp_path, resource="nvidia.com/small"))

    reservation = service.reserve("h100-mig-1g", 1)

    assert gpu_limits(service, reservation) == {"nvidia.com/small": "1"}
    assert free(service) == [6, 0, 0, 13]


def test_a_gpu_and_its_own_slices_are_never_both_handed_out(service):
    service.start(*dra.static("whole", (), ()), *dra.static("cut", dra.BALANCED, dra.BALANCED))
    assert free(service) == [2, 2, 2, 4]

    dra.hold(service, "cut", "gpu-0")
    assert free(service) == [2, 1, 1, 2]

    assert dra.allocated(service, service.reserve("h100", 2)) == ["gpu-0", "gpu-1"]
    service.reserve("h100", 1, until="queued")
    assert dra.allocated(service, service.reserve("h100-mig-3g", 1)) == [dra.name(1, "3g.40gb", 4)]


@pytest.mark.parametrize(
    ("policy", "cards"), [("packed", [1, 1]), ("distributed", [0, 0]), ("spread", [0, 1])]
)
def test_the_scheduler_allocates_exactly_the_planned_static_slices(service, policy, cards):
    sevenths = [("1g.10gb", start) for start in range(7)]
    service.start(*dra.static("a", sevenths, sevenths))
    dra.hold(service, "a", *(dra.name(1, "1g.10gb", start) for start in range(3)))

    reservation = service.reserve("h100-mig-1g", 2, node_labels={"placement": policy})

    plan = planned(service, reservation)
    assert [card for card, _ in plan] == cards
    assert dra.allocated(service, reservation) == [dra.name(c, "1g.10gb", at) for c, at in plan]


@pytest.mark.parametrize(
    ("policy", "cards"), [("packed", [1, 1]), ("distributed", [0, 0]), ("spread", [0, 1])]
)
def test_the_scheduler_allocates_the_planned_parents_of_partitions(
    service, tmp_path, policy, cards
):
    service.start(*dra.partitionable("a", 2), settings=catalog_with(tmp_path, placement=policy))
    dra.hold(service, "a", dra.name(1, "3g.40gb", 4))

    reservation = service.reserve("h100-mig-1g", 2)

    plan = planned(service, reservation)
    assert [card for card, _ in plan] == cards
    assert dra.allocated(service, reservation) == [dra.name(c, "1g.10gb", at) for c, at in plan]


def test_partitionable_capacity_follows_the_placements_that_are_left(service):
    service.start(*dra.partitionable("a", 1))
    assert free(service) == [1, 2, 3, 7]
    dra.hold(service, "a", *(dra.name(0, "1g.10gb", start) for start in (0, 1, 5)))
    assert free(service) == [0, 0, 1, 4]

    reservation = service.reserve("h100-mig-2g", 1)

    assert dra.allocated(service, reservation) == [dra.name(0, "2g.20gb", 2)]
    assert free(service) == [0, 0, 0, 2]
    service.cancel(reservation)
    service.wait_until_nothing_is_left()


def test_more_slices_than_one_claim_holds_start_together(service):
    service.start(*dra.partitionable("a", 8))

    reservation = service.reserve("h100-mig-1g", 40)

    assert len(set(dra.allocated(service, reservation))) == 40
    assert free(service)[::3] == [2, 16]
