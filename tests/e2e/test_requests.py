"""Bad, repeated and reordered messages."""

import json
import uuid

import pytest

from e2e import messages
from sandbox import fleet

REFUSALS = [
    ({"version": "0.5.1"}, "upgrade"),
    ({"version": None}, "upgrade"),
    ({"gpu_type": "h1000"}, "h100"),
    ({"gpu_type": "[/home/dev]"}, "\\[/home/dev]"),
    ({"gpu_count": 0}, "1 to 8"),
    ({"gpu_count": 9}, "1 to 8"),
    ({"gpu_count": "many"}, "gpu_count"),
    ({"gpu_type": "h100-mig-1g", "gpu_count": 64}, "not 64"),
    ({"duration_hours": -5}, "duration_hours"),
    ({"duration_hours": 1e6}, "240"),
    ({"duration_hours": None}, "duration_hours"),
    ({"github_user": ""}, "github_user"),
    ({"github_user": "../admin"}, "GitHub name"),
    ({"github_user": "nokeys"}, "key"),
    ({"dockerfile": "H4sIAAAA" * 100_000}, "--dockerimage"),
    ({"dockerimage": "ubuntu; reboot"}, "--dockerimage"),
    ({"node_labels": {"a b": "$(id)"}}, "--node-label"),
    ({"action": "process_multinode_individual"}, "unknown"),
]


def with_id_starting(prefix, **fields):
    return messages.reserve(reservation_id=prefix + str(uuid.uuid4())[len(prefix) :], **fields)


def test_every_refusal_is_a_failed_row_that_says_what_to_do(service):
    service.start(fleet.node("a", "h100"))
    requests = [messages.reserve() | change for change, _ in REFUSALS]

    service.send(*requests)

    for request, (_, remedy) in zip(requests, REFUSALS, strict=True):
        row = service.wait_status(request["reservation_id"], "failed")
        assert remedy in row["failure_reason"]
        assert "reservation_ended" in row
        assert None not in row.values()
    assert service.pods_ever_created() == []
    assert service.cli("list").count("failed") == len(REFUSALS)


def test_the_oldest_allowed_client_is_served(service):
    service.start(fleet.node("a", "h100"))

    assert service.row(service.reserve(version="0.5.2"))["cli_version"] == "0.5.2"


def test_malformed_bodies_are_logged_and_do_not_hold_up_their_batch(service):
    service.start(fleet.node("a", "h100"))
    good = messages.reserve()
    event = messages.sqs_event("not json", "[]", "{}", '{"action": "reboot"}', "[" * 10_000, good)

    service.deliver_event(event)

    service.wait_statuses(active=1)
    assert len(service.pods_ever_created()) == 1
    lines = service.log("reservation-processor").splitlines()
    assert all(isinstance(json.loads(line), dict) for line in lines)
    assert any(good["reservation_id"] in line for line in lines)
    for record in event["Records"][:-1]:
        assert any(record["messageId"] in line for line in lines), record["body"][:20]


def test_a_redelivered_reserve_neither_disturbs_nor_revives(service):
    service.start(fleet.node("a", "h100"))
    request = messages.reserve("h100", 8)
    reservation, event = request["reservation_id"], messages.sqs_event(request)
    service.deliver_event(event)
    active = service.wait_status(reservation, "active")

    service.deliver_event(event)
    service.settle()
    assert service.row(reservation) == active

    service.cancel(reservation)
    service.wait_until_nothing_is_left()
    service.wait_free("h100", 8)
    cancelled = service.row(reservation)
    service.deliver_event(event)
    service.deliver(messages.extend(reservation, 1))
    service.sweep()
    service.settle()
    row = service.row(reservation)
    assert "ended" in row.pop("extension_error")
    assert row == cancelled
    assert len(service.pods_ever_created()) == 1


def test_a_cancel_that_overtakes_its_reserve_wins(service):
    service.start(fleet.node("a", "h100"))
    by_id, by_prefix = messages.reserve(), messages.reserve()
    # The reserves were sent first, and are delivered last.
    late = messages.sqs_event(by_id, by_prefix)

    service.deliver(messages.cancel(by_id["reservation_id"]))
    service.deliver(messages.cancel(by_prefix["reservation_id"][:8]))
    service.deliver_event(late)

    service.wait_statuses(cancelled=2)
    assert service.pods_ever_created() == []


def test_a_redelivered_extension_extends_once(service):
    service.start(fleet.node("a", "h100"))
    reservation = service.reserve(hours=2)
    event = messages.sqs_event(messages.extend(reservation, 1))

    service.deliver_event(event)
    service.wait_row(reservation, lambda row: row["duration_hours"] == 3)
    service.deliver_event(event)
    service.deliver(messages.extend(reservation, 0.5))

    row = service.wait_row(reservation, lambda row: row["duration_hours"] != 3)
    service.settle()
    assert row["duration_hours"] == service.row(reservation)["duration_hours"] == 3.5


def test_an_ambiguous_prefix_cancels_nothing(service):
    service.start(fleet.node("a", "h100"))
    first, second = with_id_starting("abcd1111"), with_id_starting("abcd2222")
    service.send(first, second)
    service.wait_statuses(active=2)

    service.deliver(messages.cancel("abcd"))
    service.settle()
    assert service.statuses() == {"active": 2}

    service.deliver(messages.cancel("abcd2"))
    service.wait_status(second["reservation_id"], "cancelled")
    assert service.row(first["reservation_id"])["status"] == "active"


def test_a_request_whose_first_8_characters_are_taken_is_told_to_try_again(service):
    service.start(fleet.node("a", "h100"), fleet.node("b", "t4"))
    first = with_id_starting("abcd1111")
    clash = with_id_starting("abcd1111", gpu_type="t4", user="bob")
    service.send(first)
    service.wait_status(first["reservation_id"], "active")

    service.send(clash)

    assert "again" in service.wait_status(clash["reservation_id"], "failed")["failure_reason"]
    assert service.pod(first["reservation_id"])["spec"]["nodeName"] == "a"
    assert len(service.pods_ever_created()) == 1


def test_a_message_that_reached_the_dead_letter_queue_is_answered(service):
    request = messages.reserve()
    service.aws.client("sqs").send_message(
        QueueUrl=service.aws.queue_url("reservation-dlq"), MessageBody=json.dumps(request)
    )

    row = service.wait_status(request["reservation_id"], "failed", sweeping=True)

    assert "again" in row["failure_reason"]


@pytest.mark.parametrize("value", ["NaN", "1e999", pytest.param("[" * 500 + "]" * 500, id="deep")])
def test_a_value_that_json_cannot_hold_is_answered_in_the_row(service, value):
    request = messages.reserve(hours=0.125)

    service.deliver(json.dumps(request).replace("0.125", value))

    reason = service.wait_status(request["reservation_id"], "failed")["failure_reason"]
    assert reason.startswith("duration_hours is not")
