"""The operator's command, against a running service."""

import os
import pty
import re
import subprocess
from decimal import Decimal

import pytest

from e2e import dra, messages
from e2e.command import environment, gpuslice, gpuslice_json
from e2e.service import epoch
from sandbox import aws, fleet
from sandbox.instance import NAMESPACE


def nodes_in(report):
    return {node["name"]: node for pool in report["pools"] for node in pool["nodes"]}


def test_fleet_shows_who_holds_each_device_and_why_a_node_is_withheld(service):
    cordoned = fleet.node("off", "h100")
    cordoned["spec"]["unschedulable"] = True
    stranger = fleet.node("odd", "t4", labels={"GpuType": "v100"})
    service.start(
        fleet.node("whole", "h100"),
        fleet.node("sliced", "h100", slices=fleet.ALL_BALANCED),
        cordoned,
        stranger,
        fleet.pod("trainer", "whole", {"nvidia.com/gpu": 2}),
    )
    gpus = service.reserve("h100", 4)
    service.reserve("h100-mig-1g", 2, user="bob")
    service.reserve("h100", 4, user="carol", until="queued")

    report = gpuslice_json(service, "fleet")
    text = gpuslice(service, "fleet").stdout

    nodes = nodes_in(report)
    assert nodes["whole"]["devices"][0]["units"] == [0] * 4 + ["foreign"] * 2 + ["free"] * 2
    assert [holder["reservation_id"] for holder in nodes["whole"]["holders"]] == [gpus]
    assert nodes["off"]["withheld"] == "it is cordoned"
    assert report["uncatalogued"] == [{"node": "odd", "gpu_type": "v100"}]
    published = service.refresh()
    for supply in report["pools"][0]["skus"]:
        row = published[supply["sku"]]
        assert (supply["total"], supply["free"]) == (row["total_gpus"], row["available_gpus"])
    for expected in (
        "AAAA##..",
        f"A alice {gpus[:8]}, 4 x h100",
        "1g.10gb   AA..............",
        "xxxxxxxx",
        "withheld: it is cordoned",
        "pod default/trainer holds 2 x nvidia.com/gpu",
        "booked next: carol",
    ):
        assert expected in text, text
    assert list(nodes_in(gpuslice_json(service, "fleet", "--user", "bob"))) == ["sliced"]
    assert "the nearest is h100" in gpuslice(service, "fleet", "h101", code=1).stderr


def test_fleet_draws_the_memory_slices_of_each_card_under_dra(service):
    service.start(*dra.static("a", dra.BALANCED, ()))
    dra.hold(service, "a", dra.name(0, "2g.20gb", 0))
    service.reserve("h100-mig-3g")

    assert "[##..AAAA][........]" in gpuslice(service, "fleet").stdout


def test_a_large_fleet_is_drawn_as_one_character_a_node(service):
    nodes = [fleet.node(f"t4-{number:02}", "t4") for number in range(60)]
    nodes[1]["spec"]["unschedulable"] = True
    service.start(
        *nodes,
        fleet.pod("full", "t4-02", {"nvidia.com/gpu": 4}),
        fleet.pod("half", "t4-03", {"nvidia.com/gpu": 2}),
    )

    text = gpuslice(service, "fleet").stdout

    assert ".x#5......" in text
    assert re.search(r"it is cordoned +1 +t4-01", text)
    assert len(text.splitlines()) < 20
    assert "t4-59" in gpuslice(service, "fleet", "--all").stdout


def test_queue_gives_the_starts_that_users_are_told(service):
    service.start(fleet.node("a", "h100"))
    assert "Nobody is waiting" in gpuslice(service, "queue").stdout
    service.reserve("h100", 8)
    waiting = [service.reserve("h100", 8, user=user, until="queued") for user in ("bob", "carol")]
    part = messages.multinode(2, user="dave")[0]
    service.deliver(part)

    queue = gpuslice_json(service, "queue")

    assert [waiter["user"] for waiter in queue] == ["bob", "carol", "dave"]
    for position, (waiter, reservation) in enumerate(zip(queue, waiting, strict=False), 1):
        assert (waiter["reservation_ids"], waiter["position"]) == ([reservation], position)
        told = epoch(service.row(reservation)["estimated_start_at"])
        assert abs(epoch(waiter["start"]) - told) <= 60
    assert queue[2]["reason"] == "Only 1 of its 2 parts have come."
    assert "the devices are in use" in gpuslice(service, "queue", "--user", "bob").stdout


def test_reserve_gets_a_sku_that_the_stock_client_does_not_know(service, tmp_path):
    catalog = tmp_path / "catalog.yaml"
    catalog.write_text(
        "skus:\n- {name: h100, instance_type: p5.48xlarge, gpus_per_node: 8, vcpus: 192,"
        " memory_gib: 2048, efa_cards: 32, gpu_model: h100-80gb}\n"
        "- {name: tiny, backing: h100, profile: 1g.10gb}\n"
    )
    service.start(
        fleet.node("a", "h100", slices=fleet.ALL_BALANCED),
        settings={"GPUSLICE_CATALOG": str(catalog)},
    )

    [box] = gpuslice_json(service, "reserve", "tiny", "-g", 3, "--hours", 1, "--no-disk", user="bo")

    row = service.row(box["reservation_id"])
    assert (row["user_id"], row["github_user"], row["gpu_count"]) == ("bo", "bo", 3)
    assert (box["status"], box["ssh_command"]) == ("active", row["ssh_command"])


def test_reserve_fails_when_the_request_does(service):
    service.start(fleet.node("a", "h100"))

    assert "1 to 8" in gpuslice(service, "reserve", "h100", "-g", 9, code=1).stderr
    assert "above 0" in gpuslice(service, "reserve", "h100", "--hours", 0, code=1).stderr
    assert not service.statuses()
    refused = gpuslice(service, "reserve", "h100", "--github-user", "nokeys", code=1)
    assert "GitHub has no SSH keys" in refused.stderr


def test_a_group_is_reserved_and_cancelled_whole(service):
    service.start(fleet.node("a", "t4"), fleet.node("b", "t4"))

    boxes = gpuslice_json(service, "reserve", "t4", "--nodes", 2, "--no-disk")
    [waiter] = gpuslice_json(service, "reserve", "t4", "--no-disk", "--no-wait")
    gpuslice(service, "cancel", boxes[1]["reservation_id"][:8])

    assert ({box["node"] for box in boxes}, waiter["status"]) == ({"a", "b"}, "queued")
    service.wait_statuses(cancelled=2, active=1)


def test_cancel_touches_only_the_reservation_that_was_meant(service):
    service.start(fleet.node("a", "h100"))
    first, second = (
        service.reserve(user="bob", reservation_id=f"abc{digit}0000-0000-4000-8000-000000000000")
        for digit in "12"
    )

    assert "--user bob" in gpuslice(service, "cancel", first[:8], code=1).stderr
    assert "several" in gpuslice(service, "cancel", "abc", "--user", "bob", code=1).stderr
    assert "no live reservation" in gpuslice(service, "cancel", "ffffffff", code=1).stderr
    assert service.statuses() == {"active": 2}

    for typed in ("ABC1", first):
        [answer] = gpuslice_json(service, "cancel", typed, "--user", "bob")
        assert answer["status"] == "cancelled"
    assert service.row(second)["status"] == "active"


def test_maintenance_refuses_a_type_and_its_slices_until_it_is_off(service):
    service.start(fleet.node("a", "h100", slices=fleet.ALL_BALANCED))

    closed = gpuslice_json(service, "maintenance", "on", "H100", "--reason", "[new] driver")
    service.refresh()

    assert closed[0] == {"sku": "h100", "reason": "[new] driver"}
    assert "h100-mig-1g" in gpuslice(service, "maintenance").stdout
    refused = gpuslice(service, "reserve", "h100-mig-1g", "--no-disk", code=1)
    assert "under maintenance: [new] driver" in refused.stderr
    assert service.availability()["h100-mig-1g"]["maintenance"]
    assert gpuslice_json(service, "maintenance", "off", "h100") == []
    assert "maintenance" not in service.availability()["h100-mig-1g"]
    service.reserve("h100-mig-1g")


def test_an_operators_cancel_says_who_and_why(service):
    service.start(fleet.node("a", "t4"))
    box = service.reserve("t4", user="bob")

    gpuslice(service, "cancel", box, "--user", "bob", "--reason", "the node needs a reboot")

    assert service.row(box)["failure_reason"] == "Cancelled by alice: the node needs a reboot"


def test_usage_counts_the_time_held_inside_the_window(service):
    service.start(fleet.node("a", "h100", slices=fleet.ALL_BALANCED))
    ours = service.reserve("h100-mig-3g", 2)
    service.cancel(ours)
    inherited = {
        "reservation_id": "11111111-0000-4000-8000-000000000000",
        "user_id": "eve\x1b[2J",
        "status": "expired",
        "gpu_type": "T4",
        "gpu_count": Decimal(4),
        "launched_at": "2020-01-01T22:00:00",
        "reservation_ended": "2020-01-02T01:30:00.000000",
        "name": None,
    }
    for row in (inherited, {"reservation_id": "lock:1111", "expires_at": 1}):
        service.aws.table("reservations").put_item(Item=row)

    window = ("--since", "2020-01-02", "--until", "2020-01-03")
    [old] = gpuslice_json(service, "usage", *window)["lines"]
    [new] = gpuslice_json(service, "usage", "--since", "1h", "--by", "sku")["lines"]

    assert (old["sku"], old["gpu_hours"]) == ("t4", 6)
    assert "6.00 GPU hours" in gpuslice(service, "usage", *window).stdout
    row = service.row(ours)
    hours = (epoch(row["reservation_ended"]) - epoch(row["claimed_at"])) / 3600
    assert new["gpu_hours"] == pytest.approx(hours * 6 / 7, rel=1e-3)


def test_disk_rename_moves_the_disk_that_the_stock_client_lists(service):
    service.start()
    service.deliver({"action": "create_disk", "user_id": "bob", "disk_name": "old"})

    gpuslice(service, "disk", "rename", "old", "new", "--user", "bob")

    assert [row["disk_name"] for row in service.scan("disks")] == ["new"]
    assert "no disk named" in gpuslice(service, "disk", "rename", "old", "x", code=1).stderr


def problems(service):
    findings = gpuslice_json(service, "doctor", code=1)
    assert all(finding["remedy"] for finding in findings if finding["level"] != "ok")
    return {f["check"]: f["detail"] for f in findings if f["level"] == "problem"}


def test_doctor_passes_a_healthy_deployment_and_names_each_fault(service):
    service.start(fleet.node("a", "h100"))
    assert list(problems(service)) == ["availability"]
    service.refresh()
    assert "not checked" not in gpuslice(service, "doctor").stdout

    service.sandbox.stop_functions()
    service.aws.table("disks").delete()
    service.aws.client("sqs").delete_queue(QueueUrl=service.aws.queue_url("reconciler-queue"))
    dead_letters = service.aws.queue_url("internal-dlq")
    service.aws.client("sqs").send_message(QueueUrl=dead_letters, MessageBody="{}")
    service.kube.delete("NetworkPolicy", "gpu-dev-boxes", NAMESPACE)
    service.sandbox.add([fleet.node("typo", "h100", labels={"GpuType": "H100"})])

    found = problems(service)

    assert set(found) == {"table", "queue", "dead letters", "network policy", "node labels"}
    assert aws.name("disks") in found["table"]
    assert "typo" in found["node labels"]


def test_doctor_sees_that_the_vpc_cni_ignores_policies(service):
    service.start(fleet.node("a", "h100"))
    service.refresh()
    labels = {"app": "policy-agent"}
    agent = {"name": "agent", "image": "example.invalid/agent"}

    def set_enforcement(value):
        pod = {"containers": [agent | {"args": [f"--enable-network-policy={value}"]}]}
        template = {"metadata": {"labels": labels}, "spec": pod}
        service.kube.apply(
            {
                "apiVersion": "apps/v1",
                "kind": "DaemonSet",
                "metadata": {"name": "policy-agent", "namespace": "kube-system"},
                "spec": {"selector": {"matchLabels": labels}, "template": template},
            }
        )

    try:
        set_enforcement("false")
        assert list(problems(service)) == ["policy enforcement"]
        set_enforcement("true")
        assert "by policy-agent" in gpuslice(service, "doctor").stdout
    finally:
        service.kube.delete("DaemonSet", "policy-agent", "kube-system")


def test_colour_is_for_terminals_only(service):
    service.start(fleet.node("a", "h100"))
    screen, terminal = pty.openpty()

    subprocess.run(
        [service.sandbox.binary("gpuslice"), "fleet"],
        env=environment(service, "alice", "operator") | {"NO_COLOR": ""},
        stdout=terminal,
        check=True,
    )

    assert b"\x1b[" in os.read(screen, 4096)
    assert "........" in gpuslice(service, "fleet").stdout
