"""Measures the release binaries beside gpu-dev 0.5.3's backend. See docs/performance.md."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sandbox import SandboxError
from sandbox.instance import Sandbox

from . import commands, paths, report, targets, usage
from .rig import Rig

Measure = Callable[[Rig], Iterator[report.Row]]
Sizes = dict[Measure, tuple[int, ...]]
# Each table's measures, and the numbers of nodes at which they run.
TABLES: dict[str, Sizes] = {
    "Targets": {
        targets.cold_start: (30,),
        targets.memory: (30, 1000),
        targets.refresh: (30, 300, 1000),
        targets.cold_refresh: (300,),
        targets.reserve: (30, 300, 1000),
        targets.billed: (30,),
        targets.handover: (30, 300),
        targets.burst: (300,),
        targets.planning: (30,),
    },
    "Other paths": {
        paths.operations: (30, 1000),
        paths.upkeep: (30, 1000),
        paths.disks: (30,),
        paths.dra_fleet: (30, 250),
        paths.history: (30,),
    },
    "Commands": {commands.commands: (30, 1000), commands.up: (30,)},
    "Usage": {usage.one_reservation: (30, 1000), usage.idle_hour: (30, 1000)},
}
# These leave too much behind for the others, so each gets a sandbox of its own.
APART: tuple[Measure, ...] = (paths.dra_fleet, paths.history)
BEGAN = time.monotonic()


def name_of(measure: Measure) -> str:
    return measure.__name__.replace("_", "-")


def say(text: str) -> None:
    print(f"{time.monotonic() - BEGAN:4.0f} s  {text}", file=sys.stderr)


def run(chosen: Sizes, *, alone: bool) -> Iterator[tuple[Measure, report.Row]]:
    """In one sandbox, which grows. Its logs are kept if a measure fails."""
    sandbox = Sandbox(Path(tempfile.mkdtemp(prefix="gpuslice-bench-")))
    try:
        sandbox.start_backends("release")
        sandbox.aws.provision()
        rig = Rig(sandbox, alone=alone)
        for size in sorted({size for sizes in chosen.values() for size in sizes}):
            rig.cluster.grow(size)
            say("{} nodes of {:,} bytes, daemon pods of {:,}".format(size, *rig.cluster.weigh()))
            for measure in (measure for measure, sizes in chosen.items() if size in sizes):
                for row in measure(rig):
                    say("  ".join(filter(None, row.cells().values())))
                    yield measure, row
    finally:
        sandbox.down()
    shutil.rmtree(sandbox.directory)


def main() -> None:
    measures = {measure: sizes for table in TABLES.values() for measure, sizes in table.items()}
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("only", nargs="*", choices=list(map(name_of, measures)))
    parser.add_argument("--nodes", type=int, nargs="+", help="in place of each measure's own")
    parser.add_argument("--alone", action="store_true", help="without the baseline")
    args = parser.parse_args()
    if any(size < 30 for size in args.nodes or ()):
        parser.error("the measures need at least 30 nodes")
    chosen = {
        measure: tuple(args.nodes or sizes)
        for measure, sizes in measures.items()
        if name_of(measure) in args.only or not args.only
    }

    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    load = os.getloadavg()[0]
    shared = {measure: sizes for measure, sizes in chosen.items() if measure not in APART}
    apart: list[Sizes] = [
        {measure: (size,)} for measure in APART for size in chosen.get(measure, ())
    ]
    try:
        rows = [found for some in (shared, *apart) if some for found in run(some, alone=args.alone)]
    except SandboxError as error:
        sys.exit(f"bench: {error}")

    print(f"{os.cpu_count()} cores, with a load average of {load:.1f} at the start.")
    for title, table in TABLES.items():
        if found := [row for measure in table for maker, row in rows if maker is measure]:
            print(f"\n{title}\n\n{report.table(found)}")


main()
