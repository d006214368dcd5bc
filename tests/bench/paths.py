"""Every other path that people wait for."""

import itertools
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from e2e import dra, messages
from sandbox import Json, aws
from sandbox.stock_client import LATEST

from .report import Row, megabytes, timed
from .rig import EXPIRY, PROCESSOR, RECONCILER, UPDATER, Rig, Sample, Side, median

LIVE, ENDED = 10_000, 100_000


class Timings:
    """The steps of a story that is told several times."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self.samples: dict[str, list[Sample]] = defaultdict(list)

    def step(self, name: str, act: Callable[[], float | None]) -> None:
        self.samples[name].append(self.side.sample(act))

    def medians(self, story: Callable[[], None]) -> list[Row]:
        for _ in range(3):
            story()
        nodes = self.side.rig.cluster.size
        return [timed(name, nodes, median(samples)) for name, samples in self.samples.items()]


def _until(side: Side, request: Json, holds: Callable[[Json], object], message: Json) -> None:
    side.deliver(message)
    side.rig.service.wait_row(request["reservation_id"], holds)


def operations(rig: Rig) -> Iterator[Row]:
    def story() -> None:
        side.reserve(request := side.request("h100"))
        reservation_id, user = request["reservation_id"], request["user_id"]
        expiry = rig.service.row(reservation_id)["expires_at"]
        extension = messages.extend(reservation_id, 1, user)
        step(
            "Extend",
            partial(_until, side, request, lambda row: row["expires_at"] > expiry, extension),
        )
        step("Cancel, until the devices are free", partial(side.cancel, request))
        group = messages.multinode(2, user=side.new_user())
        step("Two whole nodes, to `active`", partial(side.reserve, *group))
        side.cancel_all()

    with rig.ours() as side:
        step = (timings := Timings(side)).step
        rows = timings.medians(story)
    yield from rows


def disks(rig: Rig) -> Iterator[Row]:
    def at_rest(user: str, name: str, message: Json) -> None:
        def probe() -> bool:
            key = {"user_id": user, "disk_name": name}
            row = rig.sandbox.aws.table("disks").get_item(Key=key).get("Item", {})
            return bool(row.get("snapshot_count") and not (row["in_use"] or row["is_backing_up"]))

        side.deliver(message)
        rig.service.wait(f"the disk {name}", probe)

    def story() -> None:
        user = side.new_user()
        for state in ("a new disk", "a disk from its snapshot"):
            request = messages.reserve("t4", 1, 8, user, no_persistent_disk=False, disk_name="work")
            step(f"Reserve with {state}", partial(side.reserve, request))
            cancel = messages.cancel(request["reservation_id"], user)
            step("Cancel, until the disk is saved", partial(at_rest, user, "work", cancel))
        names = {"source_disk": "work", "target_disk": "copy"}
        clone = {"action": "clone_disk", "user_id": user, "version": LATEST, **names}
        step("Clone a disk", partial(at_rest, user, "copy", clone))

    with rig.ours() as side:
        step = (timings := Timings(side)).step
        rows = timings.medians(story)
    yield from rows


def dra_fleet(rig: Rig) -> Iterator[Row]:
    """Three times as many nodes again, which list every placement of every slice."""
    count = rig.cluster.size * 3
    made = [dra.partitionable(f"dra-{number}", 8) for number in range(count)]
    others = (item for node, *slices in made for item in (*slices, *rig.cluster.daemons(node)))
    rig.cluster.add((node for node, *_ in made), others)
    # So that each request is served through a ResourceClaim.
    for number in range(rig.cluster.kinds["h100-mig"]):
        rig.sandbox.kube.patch("Node", f"h100-mig-{number}", {"spec": {"unschedulable": True}})
    nodes, suffix = rig.cluster.size + count, f"{count} of them with DRA"
    with rig.ours() as side:
        refresh = side.warm(partial(side.tick, UPDATER))
        start = side.warm(lambda: side.reserve(side.request("h100-mig-1g")))
        peak = max(side.pools[function].peak_bytes() for function in (UPDATER, PROCESSOR))
    yield timed(f"Availability refresh, {suffix}", nodes, refresh)
    yield timed(f"A slice, to `active`, {suffix}", nodes, start)
    yield Row(f"Peak memory, {suffix}", nodes, megabytes(peak))


def upkeep(rig: Rig) -> Iterator[Row]:
    with rig.ours() as side:
        for measure, function in (("Sweep", EXPIRY), ("Reconciler", RECONCILER)):
            yield timed(measure, rig.cluster.size, side.warm(partial(side.tick, function)))


def _add_ended_rows(rig: Rig, like: Json) -> None:
    """Copies of a real one. The item stays in DynamoDB's own form, which saves most of the time."""
    client, table = rig.sandbox.aws.client("dynamodb"), aws.name("reservations")
    key = {"reservation_id": {"S": like["reservation_id"]}}
    item = client.get_item(TableName=table, Key=key)["Item"]
    copies = (item | {"reservation_id": {"S": str(uuid.uuid4())}} for _ in range(ENDED))
    for batch in itertools.batched(copies, 25):
        client.batch_write_item(RequestItems={table: [{"PutRequest": {"Item": i}} for i in batch]})


def history(rig: Rig) -> Iterator[Row]:
    """Whatever does not fit in the cluster waits in its queues."""
    nodes, skus = rig.cluster.size, itertools.cycle(("h100", "b200", "h200", "a100"))
    with rig.ours() as side:
        side.reserve(ended := side.request("t4"))
        side.cancel(ended)
        live = [side.request(next(skus), 2) for _ in range(LIVE)]
        yield timed(f"Queueing {LIVE:,} requests", nodes, side.sample(lambda: side.deliver(*live)))
        side.wait_quiet()
        side.runs, sweep = 3, partial(side.tick, EXPIRY)
        yield timed(f"Sweep, {LIVE:,} live", nodes, side.warm(sweep))
        next_minute = time.monotonic() + 60
        _add_ended_rows(rig, ended)
        time.sleep(max(0, next_minute - time.monotonic()))
        measure = f"Sweep, {LIVE:,} live and {ENDED:,} ended"
        yield timed(f"{measure}, after a minute or more", nodes, side.sample(sweep))
        yield timed(measure, nodes, side.warm(sweep))
        yield timed(
            f"Availability refresh, {LIVE:,} live", nodes, side.warm(partial(side.tick, UPDATER))
        )

        h100s = live[::4]
        running = len(side.activated(h100s))

        def hand_over() -> float:
            side.cancel(next(request for request in h100s if side.activated([request])))
            return side.wait_active(h100s, running + 1)

        measure = f"Cancel to the next waiter's `active`, with {len(h100s) - running:,} waiting"
        yield timed(measure, nodes, side.sample(hand_over))
        side.owners.clear()  # the sandbox goes with them
