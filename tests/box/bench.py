"""Measures the gateway beside a direct connection to the same box. See docs/gateway.md."""

import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil

from bench.report import duration, megabytes, verdict
from sandbox import SandboxError

from . import node
from .instance import BoxSandbox
from .network import Host
from .users import Users

COPY_BYTES, COPY_ROUNDS = 2**30, 3
LOGIN_ROUNDS = 41
IDLE_LOGINS, AT_ONCE = 500, 20

# A direct copy with ssh's own choice of cipher, and with the one that `gpuslice setup` chooses.
PLAIN, SAME_CIPHER = "against plain ssh", "against the same cipher"

Row = Sequence[str]


class Paths:
    """Two ways to one box. The direct one starts inside the cluster's network."""

    def __init__(self, users: Users) -> None:
        users.set_up("alice")
        self.box = users.reserve_box("-h", "2", "--disk", "none")
        self.laptop, self.users = users.laptop(), users
        self.real_ssh = self.laptop.variables["SANDBOX_REAL_SSH"]

    def command(self, path: str, remote: str) -> list[str]:
        if path == "gateway":
            return self.laptop.command(self.real_ssh, "-q", self.box.name, remote)
        direct = ["-q", "-o", "StrictHostKeyChecking=accept-new", f"dev@{self.box.row['pod_ip']}"]
        cipher = ["-c", "aes128-gcm@openssh.com"] if path == SAME_CIPHER else []
        return self.laptop.command(self.real_ssh, *cipher, *direct, remote, host=Host())

    def medians(self, rounds: int, act: Callable[[str], object], *direct: str) -> list[float]:
        """Seconds through the gateway, then by each direct path. They take turns, shuffled."""
        seconds: dict[str, list[float]] = {path: [] for path in ("gateway", *direct)}
        order = random.Random(12)
        for _ in range(rounds):
            for path in order.sample(list(seconds), len(seconds)):
                began = time.monotonic()
                act(path)
                seconds[path].append(time.monotonic() - began)
        return [statistics.median(samples) for samples in seconds.values()]

    def run(self, path: str, remote: str, source: Path = Path(os.devnull)) -> None:
        with source.open("rb") as content:
            command, env = self.command(path, remote), self.laptop.variables
            subprocess.run(command, env=env, stdin=content, stdout=subprocess.DEVNULL, check=True)


def logins(paths: Paths) -> Iterator[Row]:
    through, direct = paths.medians(LOGIN_ROUNDS, lambda path: paths.run(path, "true"), PLAIN)
    target = verdict("under 100 ms longer", through - direct < 0.1)
    longer = f"{(through - direct) * 1000:+.0f} ms"
    yield "A login that runs `true`", duration(through), duration(direct), longer, target


def copies(paths: Paths) -> Iterator[Row]:
    file = paths.users.sandbox.directory / "payload"
    with file.open("wb") as content:
        for _ in range(COPY_BYTES // 2**20):
            content.write(os.urandom(2**20))
    paths.run(SAME_CIPHER, "cat >/workspace/payload", file)
    directions: dict[str, Callable[[str], None]] = {
        "to": lambda path: paths.run(path, "cat >/dev/null", file),
        "from": lambda path: paths.run(path, "cat /workspace/payload"),
    }

    def compare(link: str, *direct_paths: str) -> Iterator[Row]:
        for direction, copy in directions.items():
            through, *others = paths.medians(COPY_ROUNDS, copy, *direct_paths)
            for path, direct in zip(direct_paths, others, strict=True):
                rates = (f"{megabytes(COPY_BYTES / seconds)}/s" for seconds in (through, direct))
                share, measure = direct / through, f"1 GiB {direction} the box, {link}, {path}"
                yield measure, *rates, f"{share:.0%}", verdict("70%", share >= 0.7)

    yield from compare("no limit", PLAIN, SAME_CIPHER)
    limit = "tc qdisc add dev {} root tbf rate 1gbit burst 1m latency 20ms"
    for machine in node.MACHINES:
        Host().run(limit.format(machine.name))
        Host.of(paths.users.sandbox.processes, machine.name).run(limit.format("eth0"))
    yield from compare("1 Gbit/s", SAME_CIPHER)


def idle_logins(paths: Paths) -> Iterator[Row]:
    with ExitStack() as stack:
        sessions: list[subprocess.Popen[bytes]] = []
        while len(sessions) < IDLE_LOGINS:
            command, pipe = paths.command("gateway", "echo in; exec cat"), subprocess.PIPE
            batch = [
                subprocess.Popen(command, env=paths.laptop.variables, stdin=pipe, stdout=pipe)
                for _ in range(AT_ONCE)
            ]
            sessions += [stack.enter_context(session) for session in batch]
            if not all(each.stdout and each.stdout.readline() == b"in\n" for each in batch):
                raise SandboxError("a login failed")
        memory = sum(replica.memory_info().rss for replica in _replicas(paths.users.sandbox))
        if any(session.poll() is not None for session in sessions):
            raise SandboxError("an idle login ended")
    target = verdict("under 100 MB", memory < 100e6)
    yield f"{IDLE_LOGINS} idle logins", f"{megabytes(memory)} in both replicas", "", "", target


def _replicas(sandbox: BoxSandbox) -> list[psutil.Process]:
    nodes = filter(None, (sandbox.processes.find(machine.name) for machine in node.MACHINES))
    inside = [child for each in nodes for child in each.children(recursive=True)]
    replicas = [child for child in inside if child.is_running() and child.name() == "gateway"]
    if len(replicas) != len(node.MACHINES):
        raise SandboxError(f"found {len(replicas)} replicas of the gateway")
    return replicas


def run(profile: str) -> None:
    """In a sandbox of its own, whose logs are kept if a measure fails."""
    load = os.getloadavg()[0]
    sandbox = BoxSandbox(Path(tempfile.mkdtemp(prefix="gpuslice-bench-")))
    sandbox.start(profile)
    try:
        sandbox.serve(schedules=False)
        paths = Paths(Users(sandbox))
        print(f"{os.cpu_count()} cores, with a load average of {load:.1f} at the start.\n")
        print(
            "| Measure | Through the gateway | Direct | Difference | Target |\n" + "|---" * 5 + "|"
        )
        for measure in (logins, idle_logins, copies):
            for row in measure(paths):
                print(f"| {' | '.join(row)} |", flush=True)
    finally:
        sandbox.down()
    shutil.rmtree(sandbox.directory)
