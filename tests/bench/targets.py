"""The measures that have a target."""

import dataclasses
import json
import random
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from sandbox import Json, SandboxError, fleet
from sandbox.instance import FUNCTIONS, NAMESPACE
from sandbox.kube import Kube, is_ready

from .host import seconds_to_first_poll
from .report import Row, compared, duration, megabytes, requests, timed, times, verdict
from .rig import PROCESSOR, START_DELAY_SECONDS, UPDATER, Rig, Sample, Side, median

# The baseline starts waiters from a timer that fires once a minute.
BASELINE_HANDOVER_SECONDS = 30
BASELINE_BURST = 20
COLD_RUNS = 31


def cold_start(rig: Rig) -> Iterator[Row]:
    def measure(side: Side) -> float:
        function = side.function(PROCESSOR)
        return statistics.median(seconds_to_first_poll(function) for _ in range(15))

    yield compared("Cold start, to the first poll", None, rig.both(measure), duration, 40)


def memory(rig: Rig) -> Iterator[Row]:
    def peak(side: Side, scheduled: list[str]) -> float:
        for _ in range(3):
            side.reserve(side.request("h100"))
            for function in scheduled:
                side.tick(function)
        return max(side.pools[name].peak_bytes() for name in (PROCESSOR, *scheduled))

    with rig.ours() as side:
        ours = peak(side, [name for name in FUNCTIONS if name != PROCESSOR])
    theirs = rig.of_baseline(lambda side: peak(side, [UPDATER]))
    nodes = rig.cluster.size
    row = compared("Peak memory", nodes, (ours, theirs), megabytes, {30: 5}.get(nodes))
    if nodes == 1000:
        row = dataclasses.replace(row, target=verdict("under 128 MB", ours < 128 * 2**20))
    yield row


def refresh(rig: Rig) -> Iterator[Row]:
    def measure(side: Side) -> Sample:
        sample = side.warm(lambda: side.tick(UPDATER))
        published = rig.service.availability()["h100"]["available_gpus"]
        if published != (free := rig.cluster.free("h100", 8)):
            raise SandboxError(f"{side.function(UPDATER).binary} says {published} free, not {free}")
        return sample

    nodes = rig.cluster.size
    yield timed("Availability refresh, warm", nodes, *rig.both(measure), {300: 30}.get(nodes))


def cold_refresh(rig: Rig) -> Iterator[Row]:
    def download(kind: str) -> None:
        """The quickest way that there is: protobuf, in one piece, and nothing done with it."""
        kube, accept = rig.sandbox.kube, {"Accept": "application/vnd.kubernetes.protobuf"}
        headers = accept | {"Accept-Encoding": "identity"}
        with kube.http.stream("GET", kube.path(kind), headers=headers) as reply:
            for _ in reply.raise_for_status().iter_raw():
                pass

    def download_both() -> None:
        with ThreadPoolExecutor() as executor:
            list(executor.map(download, ("Node", "Pod")))

    # In a fixed order, one of the two would meet the API server's garbage collections each time.
    turns = [True, False] * COLD_RUNS
    random.Random(1).shuffle(turns)
    refreshes, downloads = [], []
    with rig.ours() as side:
        for is_refresh in turns:
            if is_refresh:
                with side.pools[UPDATER]:  # leaving it ends the process
                    refreshes.append(side.sample(lambda: side.tick(UPDATER)))
            else:
                downloads.append(side.sample(download_both))
    ours, floor, nodes = median(refreshes), median(downloads).seconds, rig.cluster.size
    ratio = ours.seconds / floor
    yield Row(
        "Availability refresh, cold",
        nodes,
        f"{duration(ours.seconds)}, {ratio:.2f} times the {duration(floor)} download",
        requests=requests(ours),
        target=verdict("at most 1.5 times", ratio <= 1.5) if nodes == 300 else "",
    )


def reserve(rig: Rig) -> Iterator[Row]:
    samples = rig.both(lambda side: side.warm(lambda: side.reserve(side.request("h100"))))
    nodes = rig.cluster.size
    yield timed("Message to `active`, warm", nodes, *samples, {30: 10, 300: 20}.get(nodes))


def _note_when_ready(kube: Kube, request: Json, moments: list[float]) -> None:
    path = kube.path("Pod", namespace=NAMESPACE)
    with kube.http.stream("GET", path, params={"watch": "1", "resourceVersion": "0"}) as watch:
        for pod in (json.loads(event)["object"] for event in watch.iter_lines()):
            if request["reservation_id"][:8] in pod["metadata"]["name"] and is_ready(pod):
                moments.append(time.time())
                return


def billed(rig: Rig) -> Iterator[Row]:
    lags = []

    def wait_for_ours(side: Side) -> None:
        request, ready_at = side.request("h200"), list[float]()
        arguments = (rig.sandbox.kube, request, ready_at)
        watch = threading.Thread(target=_note_when_ready, args=arguments, daemon=True)
        watch.start()
        active_at = side.reserve(request)
        watch.join()
        lags.append(active_at - ready_at[0])
        side.wait_quiet()

    def wait_for_theirs(side: Side) -> None:
        side.reserve(side.request("h200"))
        side.tick(UPDATER)  # deployed, it asks for this itself

    def warm_up(side: Side) -> Side:
        side.reserve(side.request("h100"))
        side.tick(UPDATER)
        side.wait_quiet()
        return side

    with rig.slow_nodes("h200"):
        with rig.ours(refreshes=True) as side:
            warm_up(side)
            samples = [side.sample(lambda: wait_for_ours(side)) for _ in range(3)]
        theirs = rig.of_baseline(lambda side: warm_up(side).sample(lambda: wait_for_theirs(side)))
    ours, nodes = sorted(samples, key=lambda sample: sample.billed_seconds)[1], rig.cluster.size
    figures = (ours.billed_seconds, theirs.billed_seconds if theirs else None)
    measure = f"Billed, when the pod takes {START_DELAY_SECONDS} s"
    yield compared(measure, nodes, figures, duration, 10, requests(ours, theirs))
    target = verdict("2 s", max(lags) <= 2)
    yield Row("From its Ready to `active`, worst of 3", nodes, duration(max(lags)), target=target)


def handover(rig: Rig) -> Iterator[Row]:
    with rig.ours() as side:
        holders = [side.request("t4", 4) for _ in range(0, rig.cluster.kinds["t4"], 3)]
        side.reserve(*holders)

        def hand_over() -> float:
            side.cancel(holders.pop(0))
            return side.wait_active(holders[-1:])

        samples = []
        for _ in range(side.runs):
            holders.append(side.request("t4", 4))
            side.deliver(holders[-1])
            rig.service.wait_status(holders[-1]["reservation_id"], "queued")
            samples.append(side.sample(hand_over))
    ours = median(samples)
    figures = (ours.seconds, BASELINE_HANDOVER_SECONDS)
    measure = "Cancel to the next waiter's `active`"
    yield compared(measure, rig.cluster.size, figures, duration, 20, requests(ours))


def burst(rig: Rig) -> Iterator[Row]:
    nodes, free = rig.cluster.size, rig.cluster.free
    count = nodes * 5 // 6 * 2
    room = (free("h100", 8), free("h100-mig", fleet.ALL_BALANCED["1g.10gb"]))
    fitting = sum(min(count // 2, devices) for devices in room)

    def mixed(side: Side, count: int) -> list[Json]:
        return [side.request(("h100", "h100-mig-1g")[number % 2]) for number in range(count)]

    with rig.ours() as side:
        asked = mixed(side, count)

        def serve() -> float:
            side.deliver(*asked)
            return max(time.time(), side.wait_active(asked, fitting))

        ours = side.sample(serve)
        side.wait_quiet()
        excess = max(len(side.activated(asked)), len(rig.service.pods())) - fitting
    theirs = rig.of_baseline(
        lambda side: side.sample(lambda: side.deliver(*mixed(side, BASELINE_BURST)))
    )
    rate = count / ours.seconds
    row = Row(f"A burst of {count}", nodes, f"{rate:.1f} a second", requests=requests(ours, theirs))
    if theirs:
        their_rate = BASELINE_BURST / theirs.seconds
        row = dataclasses.replace(
            row,
            baseline=f"{their_rate:.2f} a second",
            ratio=times(rate / their_rate),
            target=verdict("20x", rate >= 20 * their_rate) if nodes == 300 else "",
        )
    yield row
    measure = f"Admitted beyond the {fitting} that fit"
    yield Row(measure, nodes, str(excess), target=verdict("none", excess == 0))


def planning(rig: Rig) -> Iterator[Row]:
    """The planner alone, on the kind of fleet that it finds hardest."""
    printed = subprocess.check_output([rig.sandbox.binary("examples/planning"), "json"], text=True)
    runs = [json.loads(line) for line in printed.splitlines()]
    seconds = {(run["fleet"], run["nodes"]): run["seconds"] for run in runs}
    slowest = max(taken for (_, nodes), taken in seconds.items() if nodes == 1000)
    growth = max(
        taken / seconds[kind, nodes // 10]
        for (kind, nodes), taken in seconds.items()
        if (kind, nodes // 10) in seconds
    )
    measure = "Planning 10,000 claims and 1,000 waiters"
    yield Row(measure, 1000, duration(slowest), target=verdict("under 100 ms", slowest < 0.1))
    target = verdict("at most 15x", growth <= 15)
    yield Row("Planning ten times the size, up to", 10_000, times(growth), target=target)
