"""A stored item that cannot be decoded is set aside whole, and everything else goes on."""

from e2e import messages
from e2e.command import gpuslice, gpuslice_json
from sandbox import fleet

GARBAGE = '{"reservation": 7}'


def damage(service, scope, prefix):
    """Returns the item as it was."""
    [item] = [it for it in service.scan("ledger") if it["scope"] == scope and prefix in it["item"]]
    service.aws.table("ledger").put_item(Item=item | {"body": GARBAGE})
    service.sandbox.start_functions(schedules=False)  # A warm process would still know it.
    return item


def test_an_unreadable_entry_keeps_its_devices_and_stops_nothing_else(service):
    service.start(fleet.node("a", "t4"), fleet.node("b", "h100"))
    damaged = service.reserve("t4", 3)
    service.settle()
    item = damage(service, "pool#t4", damaged[:8])

    service.reserve("t4", 1, hours=2 / 3600, until="expired")
    waiter = service.reserve("t4", 2, user="bob", until="queued")

    service.wait_free("t4", 1)
    assert service.refresh()["h100"]["available_gpus"] == 8
    service.sandbox.invoke("mig-reconciler")
    shown = gpuslice(service, "queue")
    assert waiter[:8] in shown.stdout and damaged[:8] in shown.stderr
    assert service.metric("StalledWork") > 0
    assert item | {"body": GARBAGE} in service.scan("ledger")
    assert service.pod(damaged)

    service.aws.table("ledger").put_item(Item=item)
    service.wait_row(waiter, lambda row: "estimated_wait_minutes" in row, sweeping=True)
    assert service.metric("StalledWork") == 0


def test_a_cancel_ends_an_unreadable_entry_and_keeps_a_copy(service):
    service.start(fleet.node("a", "t4"))
    damaged = service.reserve("t4", 4)
    waiter = service.reserve("t4", 4, user="bob", until="queued")
    service.settle()
    damage(service, "pool#t4", damaged[:8])

    [answer] = gpuslice_json(service, "cancel", damaged)

    assert answer["status"] == "cancelled"
    service.wait_status(waiter, "active", sweeping=True)
    copies = [item["body"] for item in service.scan("ledger") if item["scope"] == "set-aside"]
    assert copies == [GARBAGE]


def test_an_unreadable_inbox_item_holds_up_no_other(service):
    service.start(fleet.node("a", "t4"))
    item = {"scope": "inbox#t4", "item": "1#0#junk", "format": 1, "body": GARBAGE}
    service.aws.table("ledger").put_item(Item=item)

    service.cancel(service.reserve("t4"))

    assert item in service.scan("ledger")
    assert "1#0#junk" in gpuslice(service, "doctor", code=1).stdout


def test_a_deleted_object_through_which_a_group_is_reached_is_made_again(service):
    service.start(fleet.node("a", "t4"), fleet.node("b", "t4"))
    service.send(*messages.multinode(2, "t4"))
    service.wait_statuses(active=2)
    before = service.box_objects()

    for kind, name in (found.split("/") for found in before):
        if kind in ("Service", "NetworkPolicy"):
            service.kube.delete(kind, name, "gpu-dev")
    assert service.box_objects() != before
    service.sweep()

    assert service.box_objects() == before
