"""From preparing to the end, whatever happens to the pod or its node."""

from datetime import UTC, datetime

import pytest

from e2e import messages
from e2e.service import epoch
from sandbox import fleet


def steered_node(key, value):
    return fleet.node("a", "h100", annotations={f"sandbox.gpuslice/{key}": str(value)})


def assert_all_is_released(service):
    service.wait_until_nothing_is_left()
    service.wait_free("h100", 8)


def test_the_sweep_alone_ends_a_reservation_and_starts_the_waiter(service):
    service.start(fleet.node("a", "h100"))
    holder = service.reserve("h100", 8, hours=6 / 3600, jupyter_enabled=True)
    waiter = messages.reserve("h100", 8, user="bob")
    service.deliver(waiter)
    service.sandbox.stop_functions()

    row = service.wait_status(holder, "expired", sweeping=True)
    service.wait_status(waiter["reservation_id"], "active", sweeping=True)

    assert epoch(row["reservation_ended"]) >= epoch(row["expires_at"])
    service.wait("its objects to go", lambda: holder[:8] not in str(service.box_objects()))


def test_nothing_is_left_after_an_expiry(service):
    service.start(fleet.node("a", "h100"))

    service.reserve(hours=2 / 3600, jupyter_enabled=True, until="expired")

    assert len(service.pods_ever_created()) == 1
    assert_all_is_released(service)


def test_nothing_is_left_after_a_cancel(service):
    service.start(fleet.node("a", "h100"))
    reservation = service.reserve(jupyter_enabled=True)
    assert {name.split("/")[0] for name in service.box_objects()} == {"Pod", "Secret"}

    service.cancel(reservation)

    assert_all_is_released(service)
    assert "ssh_command" not in service.row(reservation)


def test_a_cancel_while_preparing_wins(service):
    service.start(steered_node("start-delay", 3600))
    reservation = service.reserve(until="preparing")
    service.wait("the pod", lambda: service.pod(reservation))

    service.cancel(reservation)
    service.steer("a", "start-delay", None)

    assert_all_is_released(service)
    assert service.row(reservation)["status"] == "cancelled"


def test_no_invocation_waits_for_a_slow_pod_and_the_clock_starts_at_active(service):
    service.start(steered_node("start-delay", 3600))
    request = messages.reserve(hours=2)

    service.deliver(request)
    service.wait_status(request["reservation_id"], "preparing")
    released = datetime.now(UTC).timestamp()
    service.steer("a", "start-delay", None)

    row = service.wait_status(request["reservation_id"], "active")
    assert epoch(row["launched_at"]) >= released - 1
    assert epoch(row["expires_at"]) - epoch(row["launched_at"]) == pytest.approx(7200)


@pytest.mark.parametrize(("minutes_left", "warning"), [(29, 30), (14, 15), (4, 5)])
def test_an_expiry_warning_reaches_the_row_and_the_box(service, minutes_left, warning):
    service.start(fleet.node("a", "h100"))

    def box_knows(row):
        return service.box_files(reservation)["expires"] == f"{int(epoch(row['expires_at']))}\n"

    reservation = service.reserve(hours=minutes_left / 60)
    row = service.wait_row(reservation, lambda row: "warning" in row and box_knows(row))
    assert f"{warning} minutes" in row["warning"]

    service.send(messages.extend(reservation, 1))
    service.wait_row(reservation, lambda row: "warning" not in row and box_knows(row))


def test_an_image_that_cannot_be_pulled_fails_with_its_name_and_blames_no_node(service):
    service.start(fleet.node("a", "h100"), settings={"GPUSLICE_IMAGE_PULL_SECONDS": "1"})

    reservation = service.reserve(dockerimage="example.invalid/missing:1", until="failed")

    assert "example.invalid/missing:1" in service.row(reservation)["failure_reason"]
    assert_all_is_released(service)


def test_an_image_that_is_never_ready_fails_at_its_deadline(service):
    service.start(steered_node("pods", "never-ready"), settings={"GPUSLICE_PREPARING_SECONDS": "3"})

    row = service.row(service.reserve(dockerimage="example.invalid/mine:1", until="failed"))

    assert "not ready" in row["failure_reason"]
    assert "launched_at" not in row
    assert_all_is_released(service)


def test_an_eviction_is_reported_with_its_cause(service):
    service.start(fleet.node("a", "h100"))
    reservation = service.reserve()

    cause = "The node was low on resource: ephemeral-storage."
    service.patch_pod_status(
        reservation, {"phase": "Failed", "reason": "Evicted", "message": cause}
    )

    reason = service.wait_status(reservation, "failed", sweeping=True)["failure_reason"]
    assert "evicted" in reason
    assert "ephemeral-storage" in reason
    assert_all_is_released(service)


def test_a_pod_deleted_from_outside_ends_its_reservation(service):
    service.start(fleet.node("a", "h100"))
    reservation = service.reserve()
    service.settle()

    service.kube.delete("Pod", namespace="gpu-dev")

    assert "deleted" in service.wait_status(reservation, "failed", sweeping=True)["failure_reason"]
    assert_all_is_released(service)


def test_an_oom_kill_is_counted_once_and_the_box_lives_on(service):
    service.start(fleet.node("a", "h100"))
    reservation = service.reserve()
    [status] = service.pod(reservation)["status"]["containerStatuses"]
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    killed = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "finishedAt": now}}

    restarted = status | {"restartCount": 1, "lastState": killed}
    service.patch_pod_status(reservation, {"containerStatuses": [restarted]})

    service.wait_row(reservation, lambda row: "oom_count" in row, sweeping=True)
    service.sweep()
    row = service.row(reservation)
    assert (row["status"], row["oom_count"], row["oom_container"]) == ("active", 1, "gpu-dev")
    assert "OOM" in service.cli("show", reservation[:8])


def test_a_node_that_goes_silent_and_returns_costs_nobody_their_box(service):
    service.start(fleet.node("a", "h100"), settings={"GPUSLICE_NODE_LOSS_SECONDS": "3600"})
    reservation = service.reserve()

    service.steer("a", "kubelet", "lost")
    service.wait_row(reservation, lambda row: "node" in row.get("warning", ""), sweeping=True)
    service.steer("a", "kubelet", None)

    row = service.wait_row(reservation, lambda row: "warning" not in row, sweeping=True)
    assert row["status"] == "active"


@pytest.mark.parametrize("how", ["silent", "deleted"])
def test_a_lost_node_fails_its_reservations_and_leaves_nothing(service, how):
    service.start(fleet.node("a", "h100"), settings={"GPUSLICE_NODE_LOSS_SECONDS": "1"})
    reservation = service.reserve()

    if how == "silent":
        service.steer("a", "kubelet", "lost")
    else:
        service.kube.delete("Node", "a")
        # Stands in for Kubernetes' collector of orphaned pods, which the sandbox does not run.
        service.kube.delete("Pod", namespace="gpu-dev", at_once=True)

    reason = service.wait_status(reservation, "failed", sweeping=True)["failure_reason"]
    assert "node, a, was lost" in reason
    service.wait_until_nothing_is_left(sweeping=True)
    assert service.refresh()["h100"]["available_gpus"] == 0


def as_made_again(pod):
    """What an invocation that had stalled would create, long after the first pod."""
    return pod | {
        "metadata": {key: pod["metadata"][key] for key in ("name", "namespace", "labels")}
    }


def test_a_pod_that_is_made_again_is_not_given_the_first_ones_ports(service):
    service.start(fleet.node("a", "h100"))
    reservation = service.reserve()
    service.sandbox.stop_functions()
    pod = service.pod(reservation)

    service.kube.delete("Pod", namespace="gpu-dev", at_once=True)
    service.kube.create(as_made_again(pod))

    assert "deleted" in service.wait_status(reservation, "failed", sweeping=True)["failure_reason"]
    service.wait_until_nothing_is_left(sweeping=True)


def test_a_pod_that_is_made_after_the_end_is_removed_even_from_a_lost_node(service):
    service.start(fleet.node("a", "h100"), settings={"GPUSLICE_NODE_LOSS_SECONDS": "1"})
    reservation = service.reserve()
    pod = service.pod(reservation)
    service.cancel(reservation)
    service.wait_until_nothing_is_left()

    service.steer("a", "kubelet", "lost")
    service.kube.create(as_made_again(pod))

    assert service.pod(reservation)
    service.wait("the pod to go", lambda: not service.pod(reservation), sweeping=True)


def test_each_change_of_status_is_an_event(service):
    events = service.listen("Reservation State Changed")
    service.start(fleet.node("a", "h100"))
    holder = service.reserve("h100", 8)
    waiter = service.reserve("h100", 2, user="bob", until="queued")
    service.cancel(holder)
    service.wait_status(waiter, "active")
    service.cancel(waiter)
    refused = service.reserve("h100", 9, until="failed")

    def history(reservation):
        details = [event["detail"] for event in events()]
        own = [detail for detail in details if detail["reservation_id"] == reservation]
        return sorted(own, key=lambda detail: detail["at_ms"])

    def statuses(reservation):
        return {detail["status"] for detail in history(reservation)} - {"pending"}

    service.wait("the last events", lambda: statuses(refused) and "cancelled" in statuses(waiter))
    assert statuses(waiter) == {"queued", "preparing", "active", "cancelled"}
    assert statuses(refused) == {"failed"}
    last = history(waiter)[-1]
    assert (last["status"], last["user_id"], last["gpu_type"]) == ("cancelled", "bob", "h100")
