"""The sandbox's users at their laptops, and their boxes."""

import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

import pexpect

from e2e.service import PATIENCE_SECONDS, Service
from sandbox import Json, stock_client
from sandbox.instance import NAMESPACE

from .instance import BoxSandbox
from .laptop import Laptop
from .node import GPU_TYPE

Done = subprocess.CompletedProcess[str]


class Users(Service):
    """A user has the stock client as it comes, until `set_up` is called for them."""

    sandbox: BoxSandbox
    # The virtual environment on everyone's PATH, if not the one with both packages.
    python: Path | None = None

    def laptop(self, user: str = "alice") -> Laptop:
        laptop = Laptop(self.sandbox, user, self.python)
        laptop.variables |= {"TERM": "dumb", "COLUMNS": "400"}
        return laptop

    def attempt(self, *words: str | Path, user: str = "alice", typed: str = "") -> Done:
        laptop = self.laptop(user)
        return subprocess.run(
            laptop.command(*words),
            env=laptop.variables,
            input=typed,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE_SECONDS,
            start_new_session=True,  # so that ssh has no terminal to ask at
        )

    def run(self, *words: str | Path, user: str = "alice", typed: str = "") -> str:
        done = self.attempt(*words, user=user, typed=typed)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def spawn(self, line: str, user: str = "alice", **variables: str) -> pexpect.spawn:
        """Runs a line of shell at a terminal."""
        laptop = self.laptop(user)
        program, *words = laptop.command("/bin/sh", "-c", f"exec {line}")
        env = laptop.variables | variables
        return pexpect.spawn(program, words, env=env, encoding="utf-8", timeout=PATIENCE_SECONDS)

    def set_up(self, user: str) -> None:
        self.run("gpuslice", "setup", user=user)

    def client_program(self, version: str = stock_client.LATEST, name: str = "gpu-dev") -> Path:
        return Path(name) if version == stock_client.LATEST else stock_client.program(version, name)

    def _run_client(self, command: Sequence[str | Path], user: str) -> str:
        return self.run(*command, user=user)

    def reserve_box(
        self,
        *options: str,
        sku: str = GPU_TYPE,
        user: str = "alice",
        version: str = stock_client.LATEST,
    ) -> "Box":
        """Runs `gpu-dev reserve`, which returns when the box is ready."""
        before = {row["reservation_id"] for row in self.scan("reservations")}
        arguments = ["reserve", "--no-interactive", "-t", sku, "-g", "1", *options]
        output = self.cli(*arguments, user=user, version=version)
        [row] = [row for row in self.scan("reservations") if row["reservation_id"] not in before]
        assert row["status"] == "active", (output, row)
        return Box(self, row, output)

    def box(self, reservation_id: str) -> "Box":
        return Box(self, self.row(reservation_id))


class Box:
    def __init__(self, users: Users, row: Json, printed: str = "") -> None:
        self.users, self.row, self.printed = users, row, printed
        self.id: str = row["reservation_id"]
        self.owner: str = row["user_id"]
        self.name = f"gpu-dev-{self.id[:8]}"

    def attempt(self, command: str, user: str | None = None) -> Done:
        """Runs a command through the row's `ssh_command`."""
        words = shlex.split(self.row["ssh_command"])
        return self.users.attempt(*words, command, user=user or self.owner)

    def run(self, command: str) -> str:
        done = self.attempt(command)
        assert done.returncode == 0, done
        return done.stdout.removesuffix("\n")

    def wait_until(self, command: str, user: str | None = None) -> None:
        self.users.wait(f"`{command}`", lambda: self.attempt(command, user).returncode == 0)

    def log_in(self) -> pexpect.spawn:
        return self.users.spawn(self.row["ssh_command"], self.owner)

    def edit(self, *options: str) -> str:
        return self.users.cli("edit", self.id[:8], "--no-interactive", *options, user=self.owner)

    def cancel(self) -> None:
        self.users.cli("cancel", self.id[:8], "--no-interactive", user=self.owner)
        self.users.wait_status(self.id, "cancelled")
        pod = self.row["pod_name"]
        self.users.wait("the pod to go", lambda: not self.users.kube.get("Pod", pod, NAMESPACE))
