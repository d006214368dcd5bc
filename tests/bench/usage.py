"""What AWS would bill for."""

import json
from collections.abc import Iterator

from sandbox import aws

from .relay import read_units, write_units
from .report import Row, duration
from .rig import Rig, Sample, Side

SCHEDULED = [name for name, of in aws.TRIGGERS["functions"].items() if "schedule" in of]


def _row(measure: str, nodes: int, sample: Sample, times: int = 1) -> Row:
    exchanges = sample.exchanges
    entries = (json.loads(one.request)["Entries"] for one in exchanges if one.action == "PutEvents")
    counts = {
        "Invocations": len(sample.invocations),
        "Read units": read_units(exchanges),
        "Write units": write_units(exchanges),
        "SQS calls": sum("Message" in exchange.action for exchange in exchanges),
        "Events": sum(map(len, entries)),
        "Log KB": sample.log_bytes / 1000,
    }
    cells = {head: f"{count * times:,.0f}" for head, count in counts.items()}
    return Row(measure, nodes, more={"Billed": duration(sample.billed_seconds * times), **cells})


def one_reservation(rig: Rig) -> Iterator[Row]:
    def live(side: Side, sku: str) -> None:
        side.reserve(request := side.request(sku))
        side.wait_quiet()
        side.cancel(request)
        side.wait_quiet()

    with rig.slow_nodes("h200"), rig.ours(refreshes=True) as side, rig.relay.counting_units():
        live(side, "h100")
        sample = side.sample(lambda: live(side, "h200"))
    yield _row("One reservation, from request to cancel", rig.cluster.size, sample)


def idle_hour(rig: Rig) -> Iterator[Row]:
    """Sixty times one minute's schedules, with some boxes running."""
    with rig.ours() as side, rig.relay.counting_units():
        side.reserve(*(side.request(sku) for sku in ("h100", "h100-mig-1g", "b200", "t4")))
        side.wait_quiet()

        def minute() -> None:
            for function in SCHEDULED:
                side.tick(function)

        minute()
        sample = side.sample(minute)
    yield _row("An idle hour", rig.cluster.size, sample, 60)
