"""The sender is who SQS says it is, and owns only their own reservations."""

import pytest

from e2e import messages
from sandbox import fleet

SETTINGS = {"GPUSLICE_IAM_USERS": "AIDACAROL=carol", "GPUSLICE_DELEGATES": "AROABOT"}


def test_a_request_is_served_only_if_its_sender_may_act_as_its_user(service):
    service.start(fleet.node("a", "h100"), settings=SETTINGS)
    cases = [
        (messages.sent_by("alice"), "alice", "active"),
        (messages.sent_by("alice@example.com"), "alice@example.com", "active"),
        ("AIDACAROL", "carol", "active"),
        ("AROABOT:nightly", "dave", "active"),
        (messages.sent_by("bob"), "alice", "failed"),
        ("AIDACAROL", "alice", "failed"),
        ("AROAPODS:alice", "alice", "failed"),
        ("AIDAUNLISTED", "alice", "failed"),
    ]

    for sender, user, status in cases:
        request = messages.reserve(user=user, github_user="octocat")
        service.deliver(request, sender=sender)
        service.wait_status(request["reservation_id"], status)

    assert len(service.pods_ever_created()) == 4


def test_with_nothing_configured_every_request_is_refused_with_what_to_set(service):
    nobody = {"GPUSLICE_USER_ROLES": "", "GPUSLICE_DELEGATES": ""}
    service.start(fleet.node("a", "h100"), settings=nobody)

    refused = service.reserve(until="failed")

    assert "GPUSLICE_USER_ROLES" in service.row(refused)["failure_reason"]


@pytest.mark.parametrize("claimed_user", ["bob", "alice"])
def test_nobody_can_change_anothers_reservation(service, claimed_user):
    service.start(fleet.node("a", "h100"))
    reservation = service.reserve(user="alice")
    service.settle()
    before = service.row(reservation), service.box_files(reservation)

    service.deliver(
        messages.cancel(reservation, claimed_user),
        messages.cancel(reservation[:8], claimed_user),
        messages.extend(reservation, 1, claimed_user),
        messages.operation(reservation, claimed_user, action="add_user", github_username="bob"),
        messages.operation(reservation, claimed_user, action="enable_jupyter"),
        messages.operation(reservation, claimed_user, action="unheard_of"),
        messages.reserve("h100", 4, user=claimed_user, reservation_id=reservation),
        messages.reserve("h100", -1, user=claimed_user, reservation_id=reservation),
        sender=messages.sent_by("bob"),
    )

    service.settle()
    answers = ("extension_error", "add_user_error")
    row = {name: value for name, value in service.row(reservation).items() if name not in answers}
    assert (row, service.box_files(reservation)) == before
    assert len(service.pods_ever_created()) == 1


def test_anothers_early_cancel_does_not_stop_a_reserve(service):
    service.start(fleet.node("a", "h100"))
    request = messages.reserve(user="alice")
    late = messages.sqs_event(request)

    service.deliver(messages.cancel(request["reservation_id"], "bob"))
    service.deliver_event(late)

    assert service.wait_status(request["reservation_id"], "active")["user_id"] == "alice"


def test_nobody_can_join_anothers_group(service):
    service.start(fleet.node("a", "h100"), fleet.node("b", "h100"))
    first, second = messages.multinode(2, user="alice")
    stranger = messages.multinode(2, user="bob")[1]
    stranger["master_reservation_id"] = first["master_reservation_id"]

    service.deliver(first)
    service.deliver(stranger)
    service.wait_status(stranger["reservation_id"], "failed")
    service.deliver(second)

    service.wait_statuses(active=2, failed=1)


def test_a_users_limit_counts_slices_as_sevenths_across_types(service):
    nodes = [fleet.node("a", "t4"), fleet.node("b", "h100", slices=fleet.ALL_BALANCED)]
    service.start(*nodes, settings={"GPUSLICE_GPU_LIMITS": "alice=2,*=1"})
    whole = service.reserve("t4", 1)
    service.reserve("h100-mig-3g", 2)
    service.reserve("h100-mig-1g", 1)

    over = service.reserve("h100-mig-1g", 1, until="failed")
    assert "limit" in service.row(over)["failure_reason"]
    service.reserve("t4", 2, user="bob", until="failed")
    service.reserve("t4", 1, user="bob")

    service.cancel(whole)
    service.wait_free("t4", 3)
    service.reserve("h100-mig-1g", 7)


def test_a_limit_holds_against_requests_that_race_in_two_pools(service):
    nodes = [fleet.node("a", "t4"), fleet.node("b", "h100")]
    service.start(*nodes, settings={"GPUSLICE_GPU_LIMITS": "*=3"})

    service.deliver_at_once([messages.reserve(sku) for sku in 4 * ["t4", "h100"]])

    service.wait_statuses(active=3, failed=5)


def test_a_limit_holds_when_a_group_id_is_used_again_in_another_pool(service):
    service.start(settings={"GPUSLICE_GPU_LIMITS": "ali*=16"})
    held, again = messages.multinode(2, "h100"), messages.multinode(2, "h200")
    service.deliver(*held)

    service.deliver(again[0] | {"master_reservation_id": held[0]["master_reservation_id"]})

    assert "limit" in service.wait_status(again[0]["reservation_id"], "failed")["failure_reason"]


def test_a_user_whose_limit_is_now_0_cannot_extend(service):
    service.start(fleet.node("a", "t4"))
    box = service.reserve("t4")
    service.sandbox.start_functions({"GPUSLICE_GPU_LIMITS": "alice=0"}, schedules=False)

    service.send(messages.extend(box, 1))

    row = service.wait_row(box, lambda row: "Your limit is 0" in row.get("extension_error", ""))
    assert row["duration_hours"] == 2


def test_a_collaborators_extension_is_answered_and_changes_nothing(service):
    service.start(fleet.node("a", "t4"))
    box = service.reserve("t4")

    service.deliver(messages.extend(box, 1, user="bob"))

    row = service.wait_row(box, lambda row: "Only its owner" in row.get("extension_error", ""))
    assert row["duration_hours"] == 2
