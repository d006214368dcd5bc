"""The sandbox's users, with real SSH keys and the real ssh."""

import shlex
import subprocess
from pathlib import Path

import pexpect

from e2e.service import PATIENCE_SECONDS, Service
from sandbox import Json, stock_client
from sandbox.instance import NAMESPACE

from . import debian
from .node import GPU_TYPE


class Users(Service):
    def client_environment(self, user: str = "alice") -> dict[str, str]:
        variables = super().client_environment(user)
        stand_in, _, system = variables["PATH"].partition(":")
        proxy = self.sandbox.binary("gpu-dev-ssh-proxy")
        return variables | {
            "PATH": f"{stand_in}:{proxy.parent}:{debian.user_tools()}:{system}",
            "SANDBOX_REAL_SSH": str(self._ssh_of(user, Path(variables["HOME"]))),
            "TERM": "dumb",
        }

    def _ssh_of(self, user: str, home: Path) -> Path:
        """An ssh that offers only the user's key, which the stand-in GitHub lists."""
        ssh, key, programs = home / "ssh", home / "key", debian.user_tools()
        if not ssh.exists():
            keygen = [str(programs / "ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", str(key)]
            subprocess.run(keygen, check=True)
            published = self.sandbox.directory / f"keys/{user}.keys"
            published.write_text(key.with_suffix(".pub").read_text())
            options = [
                "IdentitiesOnly=yes",
                "BatchMode=yes",
                "StrictHostKeyChecking=accept-new",
                f"UserKnownHostsFile={home}/known_hosts",
                "LogLevel=ERROR",
            ]
            command = [f"{programs}/ssh", "-F/dev/null", f"-i{key}", *(f"-o{o}" for o in options)]
            ssh.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            ssh.chmod(0o755)
        return ssh

    def reserve_box(
        self, *options: str, user: str = "alice", version: str = stock_client.LATEST
    ) -> "Box":
        """Runs `gpu-dev reserve`, which returns when the box is ready."""
        before = {row["reservation_id"] for row in self.scan("reservations")}
        arguments = ["reserve", "--no-interactive", "-t", GPU_TYPE, "-g", "1", *options]
        output = self.cli(*arguments, user=user, version=version)
        [row] = [row for row in self.scan("reservations") if row["reservation_id"] not in before]
        assert row["status"] == "active", (output, row)
        return Box(self, row)

    def box(self, reservation_id: str) -> "Box":
        return Box(self, self.row(reservation_id))


class Box:
    def __init__(self, users: Users, row: Json) -> None:
        self.users, self.row = users, row
        self.id: str = row["reservation_id"]
        self.owner: str = row["user_id"]

    def attempt(self, command: str, user: str | None = None) -> subprocess.CompletedProcess[str]:
        """Runs a command through the row's `ssh_command`."""
        return subprocess.run(
            [*shlex.split(self.row["ssh_command"]), command],
            env=self.users.client_environment(user or self.owner),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE_SECONDS,
        )

    def run(self, command: str) -> str:
        done = self.attempt(command)
        assert done.returncode == 0, done
        return done.stdout.removesuffix("\n")

    def wait_until(self, command: str, user: str | None = None) -> None:
        self.users.wait(f"`{command}`", lambda: self.attempt(command, user).returncode == 0)

    def log_in(self) -> pexpect.spawn:
        return pexpect.spawn(
            "/bin/sh",
            ["-c", self.row["ssh_command"]],
            env=self.users.client_environment(self.owner),
            encoding="utf-8",
            timeout=PATIENCE_SECONDS,
        )

    def edit(self, *options: str) -> str:
        return self.users.cli("edit", self.id[:8], "--no-interactive", *options, user=self.owner)

    def cancel(self) -> None:
        self.users.cli("cancel", self.id[:8], "--no-interactive", user=self.owner)
        self.users.wait_status(self.id, "cancelled")
        pod = self.row["pod_name"]
        self.users.wait("the pod to go", lambda: not self.users.kube.get("Pod", pod, NAMESPACE))
