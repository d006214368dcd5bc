"""Runs functions as Lambda does, and keeps the bill."""

import contextlib
import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sandbox import aws
from sandbox.triggers import Triggers
from sandbox.workers import Function, Pool, Worker


@dataclass(frozen=True)
class Invocation:
    function: str
    seconds: float


class _FreezingWorker(Worker):
    """Lambda freezes a process between invocations, with any threads that it has left running."""

    def invoke(self, event: object) -> Any:
        self.process.send_signal(signal.SIGCONT)
        reply = super().invoke(event)
        self.process.send_signal(signal.SIGSTOP)
        return reply


class MeteredPool(Pool):
    def __init__(self, function: Function, bill: list[Invocation]) -> None:
        super().__init__(function)
        self.bill = bill

    def invoke(self, event: object) -> Any:
        began = time.perf_counter()
        reply = super().invoke(event)
        self.bill.append(Invocation(self.function.name, time.perf_counter() - began))
        return reply

    def _take(self) -> Worker:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return _FreezingWorker(self.function)

    def peak_bytes(self) -> int:
        """The most memory that any of its idle workers has ever had resident."""
        reports = (Path(f"/proc/{worker.process.pid}/status").read_text() for worker in self._idle)
        return 1024 * max(int(re.findall(r"VmHWM:\s*(\d+)", report)[0]) for report in reports)


def seconds_to_first_poll(function: Function) -> float:
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        env = {
            **function.env,
            "AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{server.getsockname()[1]}",
            **{f"AWS_LAMBDA_FUNCTION_{name}": "1" for name in ("NAME", "VERSION", "MEMORY_SIZE")},
        }
        began = time.perf_counter()
        with subprocess.Popen([function.binary], env=env, stdout=subprocess.DEVNULL) as process:
            try:
                poll, _ = server.accept()
                poll.recv(1)
                return time.perf_counter() - began
            finally:
                process.kill()


class Wiring(Triggers):
    """The sandbox's triggers, in this process, and without schedules."""

    @contextlib.contextmanager
    def connected(self, *, refreshes: bool) -> Iterator[None]:
        loops: list[tuple[Any, ...]] = [
            (queue, settings["batch_size"], self._invoke_with_batch)
            for queue, settings in aws.TRIGGERS["queues"].items()
        ]
        updater = "availability-updater"
        self.sqs.purge_queue(QueueUrl=self.queue_url(aws.event_queue(updater)))
        if refreshes:
            deliver = partial(self._invoke_with_event, updater)
            loops.append((aws.event_queue(updater), 1, deliver))
        threads = [threading.Thread(target=self._poll, args=loop) for loop in loops]
        self.stopping.clear()
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.stopping.set()
            for thread in threads:
                thread.join()
