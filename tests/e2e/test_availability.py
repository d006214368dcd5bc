"""What availability-updater publishes: free means that a request would really start."""

import json
import time

import pytest

from e2e import messages
from sandbox import ROOT, fleet
from sandbox.workers import InvocationError

GPU = "nvidia.com/gpu"
LAUNCH_EVENT = ROOT / "events/asg-launch.json"


def figures(row, *names):
    return tuple(row[name] for name in names)


def test_every_sku_has_a_row_with_what_the_clients_read(service):
    service.sandbox.add(fleet.default())
    started = time.time()

    table = service.refresh()

    assert table.keys() == fleet.SKUS.keys()
    names = ("total_gpus", "available_gpus", "max_reservable", "gpus_per_instance")
    assert figures(table["h100"], *names) == (16, 16, 16, 8)
    assert figures(table["h100-mig-1g"], *names) == (16, 16, 16, 16)
    assert figures(table["h100-mig-3g"], *names) == (8, 8, 8, 8)
    assert figures(table["t4"], *names) == (8, 8, 4, 4)  # its two nodes are in different zones
    assert figures(table["cpu-x86"], "total_gpus", "available_gpus") == (3, 3)
    assert figures(table["b200"], *names) == (0, 0, 0, 8)
    assert figures(table["h100"], "full_nodes_available", "desired_capacity") == (2, 3)
    assert table["h100-mig-1g"]["running_instances"] == 1
    for row in table.values():
        assert None not in row.values()
        assert int(started) <= row["last_updated_timestamp"] <= time.time()


def test_other_peoples_pods_count_as_the_scheduler_counts_them(service):
    service.sandbox.add(
        [
            fleet.node("a", "h100", annotations={"sandbox.gpuslice/stop-delay": "3600"}),
            fleet.pod("running", "a", {GPU: 1}, namespace="kube-system"),
            fleet.pod("init", "a", {GPU: 2}, in_init_container=True),
            fleet.pod("terminating", "a", {GPU: 1}),
            fleet.pod("finished", "a", {GPU: 4}),
        ]
    )
    service.kube.delete("Pod", "terminating", "default")
    finished = {"status": {"phase": "Succeeded"}}
    service.kube.patch("Pod", "finished", finished, "default", status=True)

    row = service.refresh()["h100"]

    assert figures(row, "total_gpus", "available_gpus", "full_nodes_available") == (8, 4, 0)


def test_nodes_that_would_not_take_our_pod_are_not_free(service):
    usable, tainted, cordoned, not_ready, overfull, no_cpu = (
        fleet.node(name, "h100") for name in "abcdef"
    )
    tainted["spec"]["taints"].append({"key": "dedicated", "value": "ci", "effect": "NoSchedule"})
    cordoned["spec"]["unschedulable"] = True
    not_ready["status"]["conditions"] = [{"type": "Ready", "status": "False"}]
    pods = [fleet.pod("greedy", "e", {GPU: 10}), fleet.pod("busy", "f", {"cpu": 191})]
    service.sandbox.add([usable, tainted, cordoned, not_ready, overfull, no_cpu, *pods])

    row = service.refresh()["h100"]

    assert figures(row, "available_gpus", "max_reservable", "full_nodes_available") == (8, 8, 1)


def test_cpu_slots_count_those_that_fit(service):
    service.start(fleet.node("a", "cpu-x86"))
    assert figures(service.refresh()["cpu-x86"], "total_gpus", "available_gpus") == (3, 3)

    service.reserve("cpu-x86", 0)
    service.wait_free("cpu-x86", 2)

    service.sandbox.add([fleet.pod("job", "a", {"cpu": 8})])
    assert service.refresh()["cpu-x86"]["available_gpus"] == 1
    service.reserve("cpu-x86", 0)
    service.reserve("cpu-x86", 0, until="queued")


def test_a_small_pod_beside_the_daemons_costs_no_cpu_slot(service):
    node = fleet.node("a", "cpu-x86")
    dns = fleet.pod("coredns", "a", {"cpu": "100m", "memory": "70Mi"}, namespace="kube-system")
    service.start(node, *fleet.daemons(node), dns)

    assert service.refresh()["cpu-x86"]["available_gpus"] == 3
    service.send(*(messages.reserve("cpu-x86", 0) for _ in range(3)))
    service.wait_statuses(active=3)


def test_groups_are_read_in_pages_and_matched_to_their_type_exactly(service):
    sizes = {f"a100-cr{number}": 0 for number in range(100)}
    sizes |= {"h100-cr3": 2, "h100-cr4": 1, "t4": 1, "t4-small": 3}
    for suffix, size in sizes.items():
        service.aws.create_group(f"{fleet.GROUP_PREFIX}-{suffix}", suffix.split("-cr")[0], size)
    service.aws.create_group("another-teams-nodes-h100", "h100", 5)
    service.sandbox.add([fleet.node("in-no-group", "l4")])

    table = service.refresh()

    desired = {sku: table[sku]["desired_capacity"] for sku in ("a100", "h100", "t4", "t4-small")}
    assert desired == {"a100": 0, "h100": 3, "t4": 1, "t4-small": 3}
    assert table["h100"]["available_gpus"] == 0
    assert table["l4"]["available_gpus"] == 4


def test_a_launch_event_brings_a_refresh(service):
    service.sandbox.add([fleet.node("a", "h100")])

    service.sandbox.invoke("availability-updater", json.loads(LAUNCH_EVENT.read_text()))

    assert service.availability()["h100"]["available_gpus"] == 8


def test_a_refresh_makes_as_many_requests_at_30_nodes_as_at_3(service):
    def requests_after_adding(numbers):
        nodes = [fleet.node(f"node-{number}", "h100") for number in numbers]
        service.sandbox.add([*nodes, *(pod for node in nodes for pod in fleet.daemons(node))])
        before = len(service.kubernetes_requests())
        assert service.refresh()["h100"]["available_gpus"] == 8 * numbers.stop
        requests = service.kubernetes_requests()[before:]
        return sorted((request["verb"], request["objectRef"]["resource"]) for request in requests)

    at_3 = requests_after_adding(range(3))
    at_30 = requests_after_adding(range(3, 30))

    assert ("list", "nodes") in at_3
    assert at_30 == at_3


def test_a_refresh_changes_nothing_when_kubernetes_is_down(service):
    service.sandbox.add([fleet.node("a", "h100"), fleet.pod("job", "a", {GPU: 3})])
    before = service.refresh()
    assert before["h100"]["available_gpus"] == 5

    service.sandbox.processes.stop("kube-apiserver")
    with pytest.raises(InvocationError):
        service.refresh()

    assert service.availability() == before


def test_an_older_refresh_never_overwrites_a_newer_one(service):
    service.sandbox.add([fleet.node("a", "h100")])
    row = service.refresh()["h100"]
    newer = row | {
        "available_gpus": 1,
        "last_updated_timestamp": row["last_updated_timestamp"] + 3600,
        "observed_at_ms": row["observed_at_ms"] + 3_600_000,
    }
    service.aws.table("gpu-availability").put_item(Item=newer)

    assert service.refresh()["h100"] == newer


def test_maintenance_survives_a_refresh_and_refuses_new_requests(service):
    service.start(fleet.node("a", "h100"), fleet.node("b", "t4"))
    running = service.reserve("h100")
    service.aws.table("gpu-availability").update_item(
        Key={"gpu_type": "h100"},
        UpdateExpression="SET maintenance = :on, maintenance_reason = :reason",
        ExpressionAttributeValues={":on": True, ":reason": "driver upgrade"},
    )

    row = service.refresh()["h100"]
    refused = service.reserve("h100", until="failed")

    assert figures(row, "maintenance", "maintenance_reason") == (True, "driver upgrade")
    assert "driver upgrade" in service.row(refused)["failure_reason"]
    assert service.row(running)["status"] == "active"
    service.reserve("t4")
