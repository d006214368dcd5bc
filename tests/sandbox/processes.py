"""Background processes that outlive the command that started them, and are ended by their ID."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from . import SandboxError

# Below the ports that the kernel gives to outgoing connections, and below NodePorts.
PORTS = range(12000, 30000)


def unwind_when_told_to_stop() -> None:
    """Treats SIGTERM and SIGHUP as Ctrl-C, so that whoever started a sandbox can stop it."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)


def free_ports(*names: str) -> dict[str, int]:
    def is_free(port: int) -> bool:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return True
        return False

    return dict(zip(names, filter(is_free, random.SystemRandom().sample(PORTS, 500)), strict=False))


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for[T](what: str, probe: Callable[[], T | None], seconds: float = 120) -> T:
    """Polls until `probe` returns something true, and returns that."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise SandboxError(f"gave up after {seconds:g} s waiting for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.4)
    return found


def _birth(pid: int) -> str:
    """The boot and the tick at which a process began. A later one with the same ID has another."""
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2]
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + after_name.split()[19]


class Processes:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.records = directory / "run"
        self.logs = directory / "logs"

    def start(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None
    ) -> None:
        """Starts a process group that sees only `env`, and logs to logs/NAME.log."""
        record = self.records / f"{name}.json"
        argv, env = [str(word) for word in command], dict(env or {})
        scratch = str(self.directory / "tmp")
        with open(self.logs / f"{name}.log", "ab") as log:
            process = subprocess.Popen(
                argv,
                env={"HOME": scratch, "TMPDIR": scratch, **env},
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        identity = {"pid": process.pid, "birth": _birth(process.pid)}
        record.write_text(json.dumps(identity | {"command": argv, "env": env}))

    def run_before_stopping(self, name: str, command: Sequence[str]) -> None:
        """Has `stop` run the command first, whichever process calls it."""
        record = self.records / f"{name}.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"farewell": command}))

    def find(self, name: str) -> psutil.Process | None:
        record = self.records / f"{name}.json"
        with contextlib.suppress(OSError, psutil.Error):
            known = json.loads(record.read_text())
            process = psutil.Process(known["pid"])
            if (
                known.get("birth") == _birth(process.pid)
                and process.status() != psutil.STATUS_ZOMBIE
            ):
                return process
        return None

    def running(self) -> list[str]:
        return [record.stem for record in self.records.glob("*.json") if self.find(record.stem)]

    def stop(self, name: str, grace_seconds: float = 0) -> None:
        """Ends a process and its children, after asking first if given time to."""
        if not (process := self.find(name)):
            return
        if farewell := json.loads((self.records / f"{name}.json").read_text()).get("farewell"):
            subprocess.run(farewell, env={"PATH": os.defpath}, capture_output=True, check=False)
        if grace_seconds:
            process.terminate()
            with contextlib.suppress(SandboxError):
                wait_for(f"{name} to stop", lambda: not self.find(name), grace_seconds)
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            os.killpg(process.pid, signal.SIGKILL)
            wait_for(f"{name} to end", lambda: process.status() == psutil.STATUS_ZOMBIE)

    def start_again(self, name: str) -> None:
        record = json.loads((self.records / f"{name}.json").read_text())
        self.start(name, record["command"], record["env"])

    def wait_until(self, name: str, is_ready: Callable[[], object]) -> None:
        """Waits for a process to be ready, and fails at once, with its log, if it has died."""

        def probe() -> object:
            if (ready := is_ready()) or self.find(name):
                return ready
            log = self.logs / f"{name}.log"
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-10:])
            raise SandboxError(f"{name} stopped. The end of {log}:\n{tail}")

        wait_for(f"{name} (see {self.logs / name}.log)", probe)
