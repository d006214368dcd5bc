"""Persistent disks, as their users see them."""

import json
import time

import pytest

from e2e import messages
from e2e.command import gpuslice
from e2e.disks import CLAIM, SNAPSHOT, Disks
from sandbox import aws, fleet, stock_client
from sandbox.instance import USER_ROLE


@pytest.fixture
def disks(service):
    service.start(fleet.node("t4-a", "t4"), fleet.node("h100-b", "h100", zone=aws.ZONES[1]))
    return Disks(service)


def test_the_default_disk_follows_its_user_to_another_zone(service, disks):
    first = disks.reserve()
    disks.write(first, "thesis")
    held = disks.row()
    assert (held["in_use"], held["attached_to_reservation"]) == (True, first)
    assert service.row(first)["disk_name"] == "default"

    service.cancel(first)
    saved = disks.wait_at_rest()
    assert (saved["snapshot_count"], saved["pending_snapshot_count"]) == (1, 0)
    assert "attached_to_reservation" not in saved
    disks.wait_for_count("PersistentVolume", 0)
    service.wait_until_nothing_is_left()

    second = disks.reserve(gpu_type="h100")
    assert disks.read(second) == "thesis"
    [volume] = service.kube.list("PersistentVolume")
    assert aws.ZONES[1] in json.dumps(volume["spec"]["nodeAffinity"])
    kept = service.kube.list(CLAIM) + service.kube.list(SNAPSHOT)
    assert [item["metadata"].get("ownerReferences") for item in kept] == [None, None]
    assert disks.read(disks.reserve(user="bob")) is None


@pytest.mark.parametrize("version", stock_client.VERSIONS)
def test_the_stock_client_manages_disks(service, disks, version):
    def cli(*args):
        return service.cli("disk", *args, version=version)

    assert "created successfully" in cli("create", "work")
    service.cli("reserve", "--no-interactive", "-tt4", "-g1", "-h1", "--disk=work", version=version)
    [box] = [row["reservation_id"] for row in service.scan("reservations")]
    disks.write(box, "results")
    assert "In Use" in cli("list")
    service.cancel(box)
    disks.wait_at_rest("work")

    assert f"/{USER_ROLE}:alice/" in disks.row("work")["latest_snapshot_content_s3"]
    assert "This pod is simulated." in cli("list-content", "work")
    cli("clone", "work", "copy")
    assert "marked for deletion" in cli("delete", "work", "--yes")
    assert disks.row("work")["is_deleted"]
    assert disks.read(disks.reserve("copy")) == "results"


def test_the_sdk_sees_clones_and_deletes_disks(service, disks):
    disks.fill("work", "results")
    box = disks.reserve("work")

    listed = service.sdk("print([(d.name, d.in_use, d.reservation_id) for d in client.disks()])")
    service.sdk("client.clone_disk('work', 'copy'); client.delete_disk('copy')")

    assert listed.strip() == str([("work", True, box)])
    assert disks.wait_row("copy", lambda row: row["is_deleted"])["snapshot_count"] == 1


def test_one_reservation_holds_a_disk(service, disks):
    holder = disks.reserve()

    without = disks.reserve()
    refused = disks.reserve("default", until="failed")
    disks.ask("clear_disk_lock", disk_name="default")
    disks.ask("delete_disk", disk_name="default")

    assert disks.folder(without) is None
    assert "disk_name" not in service.row(without)
    assert "no persistent disk" in service.row(without)["current_detailed_status"]
    assert f"in use by reservation {holder[:8]}" in service.row(refused)["failure_reason"]
    assert (disks.row()["attached_to_reservation"], disks.row()["is_deleted"]) == (holder, False)


def test_a_burst_over_two_pools_lends_the_disk_once(service, disks):
    burst = [
        messages.reserve(gpu_type, no_persistent_disk=False) for gpu_type in ["t4", "h100"] * 4
    ]

    service.send(*burst, *burst)

    service.wait_statuses(active=8)
    [holder] = [row for row in service.scan("reservations") if "disk_name" in row]
    assert disks.row()["attached_to_reservation"] == holder["reservation_id"]
    assert len(disks.names(CLAIM)) == 1


def test_a_reserve_on_the_heels_of_a_cancel_gets_the_disk(service, disks):
    first = disks.reserve("work")
    disks.write(first, "latest")
    again = messages.reserve("h100", no_persistent_disk=False, disk_name="work")

    service.deliver(messages.cancel(first), again)

    service.wait_status(again["reservation_id"], "active")
    assert disks.read(again["reservation_id"]) == "latest"


def test_gpus_are_freed_at_once_and_a_waiter_for_its_disk_keeps_its_place(service, disks):
    disks.steer("snapshot-delay", 3600)
    first = disks.reserve(count=4)
    disks.write(first, "latest")
    passer = service.reserve("t4", 4, user="bob", until="queued")
    service.cancel(first)
    service.wait_status(passer, "active")
    service.cancel(passer)

    waiter = disks.reserve(count=4, until="queued")
    later = service.reserve("t4", 4, user="bob", until="queued")

    row = service.wait_row(waiter, lambda row: "being saved" in row["current_detailed_status"])
    assert (row["queue_position"], service.row(later)["queue_position"]) == (1, 2)
    assert disks.row()["is_backing_up"] and not disks.row()["in_use"]
    disks.steer("snapshot-delay", 0)
    service.wait_status(waiter, "active")
    assert disks.read(waiter) == "latest"
    assert service.row(later)["status"] == "queued"


def test_a_clone_waits_for_the_save_and_outlives_the_pruning_of_its_source(service, disks):
    disks.steer("snapshot-delay", 3600)
    box = disks.reserve("work")
    disks.write(box, "cloned")
    service.cancel(box)
    disks.ask("clone_disk", source_disk="work", target_disk="copy")
    assert disks.row("copy")["is_backing_up"]
    disks.steer("snapshot-delay", 0)
    disks.wait_at_rest("copy")

    for round_ in range(4):
        disks.fill("work", f"round {round_}")

    assert disks.row("work")["snapshot_count"] == 3
    disks.wait_for_count("VolumeSnapshotContent", 4)
    assert disks.read(disks.reserve("copy")) == "cloned"
    assert disks.read(disks.reserve("work")) == "round 3"


def test_a_deleted_disk_comes_back_when_it_is_named(service, disks):
    disks.fill(None, "regretted")
    delete = messages.sqs_event(
        {"action": "delete_disk", "user_id": "alice", "disk_name": "default"}
    )
    service.deliver_event(delete)
    in_30_days = time.strftime("%Y-%m-%d", time.gmtime(time.time() + 30 * 86400))
    assert disks.row()["delete_date"] == in_30_days

    implied = disks.reserve()
    named = disks.reserve("default")

    assert "'default' was deleted" in service.row(implied)["current_detailed_status"]
    assert disks.read(named) == "regretted"
    service.cancel(named)
    service.deliver_event(delete)
    assert not disks.wait_at_rest()["is_deleted"]


def test_a_renamed_disk_keeps_its_data_and_frees_its_name(service, disks):
    def rename(new, code=0):
        return gpuslice(service, "disk", "rename", "old", new, "--user", "alice", code=code).stderr

    disks.ask("create_disk", disk_name="taken")
    box = disks.reserve("old")
    disks.write(box, "moved")
    assert "in use" in rename("new", code=1)
    service.cancel(box)
    disks.wait_at_rest("old")
    assert "already" in rename("taken", code=1)

    rename("new")
    rename("new")

    assert disks.row("old") == {}
    assert disks.read(disks.reserve("new")) == "moved"
    assert disks.read(disks.reserve("old")) is None


@pytest.mark.parametrize("name", ["$(reboot)", "[/red]", "../bob", "x" * 65])
def test_a_bad_name_makes_nothing(service, disks, name):
    refused = disks.reserve(name, until="failed")
    disks.ask("create_disk", disk_name=name)

    assert "is not a disk name" in service.row(refused)["failure_reason"]
    assert service.scan("disks") == []


@pytest.mark.parametrize("version", stock_client.VERSIONS)
def test_the_stock_client_shows_why_a_disk_command_was_refused(service, disks, version):
    operation = service.sdk("print(client.clone_disk('typo', 'copy', poll=False))").strip()
    row = service.wait_status(operation, "failed")

    disks.ask("delete_disk", disk_name="another", operation_id=operation)

    assert service.row(operation) == row
    assert operation[:8] in service.cli("list", version=version)
    assert "has no disk named 'typo'" in service.cli("show", operation[:8], version=version)
    assert service.scan("disks") == []


def test_a_disk_of_the_previous_backend_is_not_overwritten(service, disks):
    old = {"user_id": "alice", "disk_name": "default", "snapshot_count": 7, "disk_size": None}
    service.aws.table("disks").put_item(Item=old)

    implied, named = disks.reserve(), disks.reserve("default", until="failed")

    assert "gpuslice adopt" in service.row(implied)["current_detailed_status"]
    assert "gpuslice adopt" in service.row(named)["failure_reason"]
    assert disks.row() == old


def test_only_the_first_of_sixteen_nodes_has_the_disk(service):
    service.start(*(fleet.node(f"t4-{number}", "t4") for number in range(16)))
    disks = Disks(service)
    group = [part | {"no_persistent_disk": False} for part in messages.multinode(16, "t4")]

    service.deliver(*group)

    service.wait_statuses(active=16)
    has_disk = [disks.folder(part["reservation_id"]) is not None for part in group]
    assert has_disk == [True] + [False] * 15


def test_a_group_is_refused_whole_when_its_disk_is_held(service, disks):
    holder = disks.reserve("work", gpu_type="h100")
    service.sandbox.add([fleet.node("t4-b", "t4")])
    group = messages.multinode(2, "t4")

    service.send(group[0] | {"no_persistent_disk": False, "disk_name": "work"}, group[1])

    for part in group:
        row = service.wait_status(part["reservation_id"], "failed")
        assert f"in use by reservation {holder[:8]}" in row["failure_reason"]


def test_a_node_with_no_zone_serves_disks(service):
    node = fleet.node("bare", "t4")
    del node["metadata"]["labels"]["topology.kubernetes.io/zone"]
    service.start(node)
    disks = Disks(service)

    disks.fill(None, "anywhere")

    assert disks.read(disks.reserve()) == "anywhere"


def test_each_user_has_one_shared_folder(service):
    settings = {"GPUSLICE_SHARED_STORAGE_CLASS": "gpuslice-shared"}
    service.start(fleet.node("t4-a", "t4"), settings=settings)
    disks = Disks(service)
    users = ["ada@example.com", "ada@example.com", "Ada@example.com"]
    boxes = [service.reserve("t4", user=user, github_user="ada") for user in users]

    first, second, other = (disks.folder(box, "/shared-personal") for box in boxes)

    assert first == second != other
    for box in boxes:
        service.cancel(box)
    service.wait_until_nothing_is_left()
    service.sweep()
    assert len(disks.names(CLAIM)) == 2


def test_a_box_with_no_disk_costs_no_storage_calls(service, disks):
    service.cancel(service.reserve("t4"))
    service.wait_until_nothing_is_left()

    asked = {
        call.get("objectRef", {}).get("resource", "") for call in service.kubernetes_requests()
    }
    assert "pods" in asked
    assert [kind for kind in asked if "volume" in kind] == []
    assert service.scan("disks") == []
