"""Order of arrival, backfill, and ETAs that come true."""

import time

import pytest

from e2e import messages
from e2e.service import epoch
from sandbox import fleet

SECONDS = 1 / 3600


def test_a_cancel_starts_the_next_waiter_and_moves_the_rest_up(service):
    service.start(fleet.node("a", "h100"))
    holder = service.reserve("h100", 8)
    first, second = (service.reserve("h100", 8, user=user, until="queued") for user in ("b", "c"))
    assert [service.row(waiter)["queue_position"] for waiter in (first, second)] == [1, 2]

    service.cancel(holder)

    service.wait_status(first, "active")
    assert service.wait_row(second, lambda row: row["queue_position"] == 1)["status"] == "queued"


def test_devices_are_free_only_once_their_pod_is_gone(service):
    service.start(fleet.node("a", "h100", annotations={"sandbox.gpuslice/stop-delay": "3600"}))
    holder = service.reserve("h100", 8)
    waiter = service.reserve("h100", 1, user="bob", until="queued")

    service.cancel(holder)
    service.wait("the delete", lambda: "deletionTimestamp" in service.pod(holder)["metadata"])
    service.sweep()
    assert service.row(waiter)["status"] == "queued"
    assert service.refresh()["h100"]["available_gpus"] == 0

    service.steer("a", "stop-delay", None)
    service.wait_status(waiter, "active")


def test_etas_follow_from_the_ends_of_those_ahead(service):
    service.start(fleet.node("a", "h100"))
    short = service.reserve("h100", 4, hours=1)
    long = service.reserve("h100", 4, hours=3)
    ends = [epoch(service.row(holder)["expires_at"]) for holder in (short, long)]

    etas = service.refresh()["h100"]["size_etas"]
    assert [float(etas[size]) for size in "48"] == pytest.approx(ends, abs=60)

    first = service.reserve("h100", 8, hours=2, user="bob", until="queued")
    second = service.reserve("h100", 8, hours=1, user="carol", until="queued")

    def waits():
        return [float(service.row(one)["estimated_wait_minutes"]) for one in (first, second)]

    assert waits() == pytest.approx([180, 300], abs=3)
    service.send(messages.extend(long, 1))
    service.wait("the ETAs to follow", lambda: waits() == pytest.approx([240, 360], abs=3))


def test_a_waiters_row_is_not_rewritten_while_nothing_changes(service):
    service.start(fleet.node("a", "h100"), fleet.pod("job", "a", {"nvidia.com/gpu": 8}))
    waiter = service.reserve(until="queued")
    service.settle()
    # A rewrite would put the position back.
    marked = service.row(waiter) | {"queue_position": 99}
    service.aws.table("reservations").put_item(Item=marked)

    service.sweep()
    service.settle()

    assert service.row(waiter) == marked


def test_an_expiry_starts_the_waiter_when_it_was_promised(service):
    service.start(fleet.node("a", "h100"))
    holder = service.reserve("h100", 8, hours=5 * SECONDS)
    expires = epoch(service.row(holder)["expires_at"])
    waiter = messages.reserve("h100", 8, user="bob")
    service.send(waiter)

    started = service.wait_status(waiter["reservation_id"], "active")

    ended = service.row(holder)
    assert ended["status"] == "expired"
    assert expires <= epoch(ended["reservation_ended"]) <= epoch(started["launched_at"])
    assert epoch(started["launched_at"]) <= time.time()


def test_small_requests_pass_a_large_one_only_if_they_do_not_delay_it(service):
    service.start(fleet.node("a", "h100"))
    holder = service.reserve("h100", 4, hours=2)
    large = service.reserve("h100", 8, user="bob", until="queued")
    promised = service.row(large)["estimated_start_at"]

    too_long = service.reserve("h100", 1, hours=3, user="carol", until="queued")
    brief = service.reserve("h100", 1, hours=1, user="dave")
    assert service.row(large)["estimated_start_at"] == promised

    service.send(messages.extend(brief, 2, "dave"))
    refusal = service.wait_row(brief, lambda row: "extension_error" in row)["extension_error"]
    assert "at most 0.9" in refusal or "at most 1 " in refusal
    service.send(messages.extend(brief, 0.5, "dave"))
    service.wait_row(brief, lambda row: row["duration_hours"] == 1.5)

    service.cancel(brief)
    service.cancel(holder)
    service.wait_status(large, "active")
    assert service.row(too_long)["status"] == "queued"


def test_a_request_with_no_start_time_says_why_and_blocks_nobody(service):
    service.start(fleet.node("a", "h100"), fleet.pod("job", "a", {"nvidia.com/gpu": 1}))

    large = service.reserve("h100", 8, until="queued")
    small = service.reserve("h100", 7, hours=24, user="bob")

    row = service.row(large)
    assert "estimated_wait_minutes" not in row
    assert "no known end" in row["current_detailed_status"]

    service.cancel(small)
    service.kube.delete("Pod", "job", "default")
    service.wait_status(large, "active", sweeping=True)


def test_a_waiter_is_told_of_a_sku_that_is_free_now(service):
    service.start(fleet.node("a", "h100", slices={"1g.10gb": 1, "3g.40gb": 2}))
    service.reserve("h100-mig-1g")
    service.refresh()

    waiter = service.row(service.reserve("h100-mig-1g", user="bob", until="queued"))

    assert "h100-mig-3g is free now" in waiter["current_detailed_status"]
    assert float(waiter["estimated_wait_minutes"]) == pytest.approx(120, abs=3)


def test_a_new_node_starts_a_waiter_at_the_next_sweep(service):
    service.start()
    waiter = service.reserve("h100", 8, until="queued")

    service.sandbox.add([fleet.node("a", "h100")])
    service.sweep()

    service.wait_status(waiter, "active")


def test_a_request_that_waits_too_long_is_ended(service):
    service.start(settings={"GPUSLICE_QUEUED_SECONDS": "2"})

    ended = service.reserve(until="cancelled")

    assert "waited" in service.row(ended)["failure_reason"]
