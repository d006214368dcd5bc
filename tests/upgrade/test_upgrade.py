"""The last release's real binaries fill a sandbox. Then this tree's take over, one at a time."""

import contextlib

import pytest

from e2e import messages
from e2e.command import gpuslice
from e2e.disks import Disks
from e2e.service import PROCESSOR
from e2e.test_slicing import STATE, assign, layout, managed, metadata, wait_settled
from sandbox import fleet
from sandbox.workers import InvocationError
from upgrade import release

pytestmark = pytest.mark.skipif(not release.is_in_history(), reason="this clone is shallow")

PATIENT = {"GPUSLICE_RESLICE_DEADLINE_SECONDS": "900"}
ALL_SMALL = {"mig-1g.18gb": 56}


def test_everything_that_the_last_release_stored_carries_on(service, tmp_path):
    sandbox, disks = service.sandbox, Disks(service)
    old, new = release.binaries(), sandbox.binary(PROCESSOR).parent

    sandbox.use_binaries(old)
    nodes = [fleet.node("a", "h100"), fleet.node("b", "h100"), fleet.node("c", "t4")]
    service.start(*nodes, managed("d", "h200", mig="hang"), settings=PATIENT)
    disks.fill("resting", "saved before")
    box = disks.reserve(count=4, jupyter_enabled=True)
    disks.write(box, "written before")
    first, second = (service.reserve("t4", 4, user=user, until="queued") for user in ("bo", "cy"))
    group = messages.multinode(2)
    service.send(*group)
    members = [
        service.wait_status(it["reservation_id"], "active")["reservation_id"] for it in group
    ]
    assign(service, "all-1g.18gb", node="d")
    service.wait("the re-slice", lambda: metadata(service, "d")["labels"].get(STATE) == "pending")
    sandbox.stop_functions()
    pods = {it: service.pod(it)["metadata"]["uid"] for it in (box, *members)}
    assert {item["format"] for item in service.scan("ledger") if "body" in item} == {1}

    for name in release.PROGRAMS:
        (tmp_path / name).symlink_to((new if name == PROCESSOR else old) / name)
    sandbox.use_binaries(tmp_path)
    service.deliver(messages.extend(box, 1), messages.extend(members[0], 1))
    written = [item for item in service.scan("ledger") if item.get("format") == 2]
    for name in ("reservation-expiry", "mig-reconciler", "availability-updater"):
        with contextlib.suppress(InvocationError):
            sandbox.invoke(name)
    ledger = service.scan("ledger")
    assert written and all(item in ledger for item in written), "an old function changed an item"

    sandbox.use_binaries(new)
    sandbox.start_functions(PATIENT, schedules=False)
    assert service.metric("StalledWork") == 0
    for reservation, uid in pods.items():
        row = service.row(reservation)
        assert (row["status"], row["duration_hours"]) == ("active", 3)
        assert "-W %h:%p" in row["ssh_command"]
        assert service.pod(reservation)["metadata"]["uid"] == uid
    assert "all-1g.18gb" in layout(service, "status").stdout
    assert second[:8] in gpuslice(service, "queue").stdout

    service.steer("d", "mig", None)
    sandbox.invoke("mig-reconciler")
    wait_settled(service, "d", ALL_SMALL)
    service.cancel(members[1])
    service.wait_status(members[0], "cancelled")
    service.cancel(box)
    for waiter in (first, second):
        service.wait_status(waiter, "active")
        service.cancel(waiter)
    for name, text in [(None, "written before"), ("resting", "saved before")]:
        again = disks.reserve(name)
        assert disks.read(again) == text
        service.cancel(again)
    service.wait_until_nothing_is_left(sweeping=True)
