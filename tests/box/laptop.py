"""A user's machine, with ssh, the stock client and our wheel. It reaches the gateway and AWS."""

import shlex
import subprocess
from pathlib import Path

from sandbox import SandboxError, stock_client, tools
from sandbox.instance import TARGET_DIR, Sandbox

from . import network
from .network import Host


def wheel() -> Path:
    if not (found := sorted((TARGET_DIR / "wheels").glob("gpuslice-*.whl"))):
        raise SandboxError("there is no wheel: run `make wheel`")
    return found[-1]


def stock_packages() -> list[str]:
    return [f"--requirements={tools.REQUIREMENTS}/gpu-dev-{stock_client.LATEST}.txt"]


def install(environment: Path, *packages: str | Path) -> None:
    """Installs into a new or existing virtual environment, from what `make tools` has cached."""
    python = tools.path("python") / "bin"
    uv: list[str | Path] = [python / "uv", "-q", "--offline", "--cache-dir", tools.CACHE / "uv"]
    if not environment.exists():
        subprocess.run([*uv, "venv", "--python", python / "python", environment], check=True)
    options: list[str | Path] = ["--compile-bytecode", "--python", environment]
    subprocess.run([*uv, "pip", "install", *options, *packages], check=True)


class Laptop:
    """Each user has a home of their own on it, with an SSH key that the stand-in GitHub lists."""

    def __init__(self, sandbox: Sandbox, user: str, python: Path | None = None) -> None:
        self.python = python or sandbox.directory / "laptop-venv"
        variables = stock_client.environment(sandbox.directory, sandbox.aws, user, set_up=False)
        self.home = Path(variables["HOME"])
        self.is_new = not (self.home / "etc").exists()
        if self.is_new:
            self._furnish(sandbox, user)
        stand_in, ssh_tools = variables["PATH"].partition(":")[0], tools.path("ssh") / "bin"
        unset = ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL_")
        self.variables = {
            **{name: value for name, value in variables.items() if not name.startswith(unset)},
            "AWS_ENDPOINT_URL": sandbox.aws.ministack.replace("127.0.0.1", network.AWS),
            "PATH": f"{stand_in}:{self.python}/bin:{ssh_tools}:/usr/bin:/bin",
            "SANDBOX_REAL_SSH": str(ssh_tools / "ssh"),
        }
        self.host = Host.of(sandbox.processes, "laptop")

    def command(self, *words: str | Path, host: Host | None = None) -> list[str]:
        """Runs the words with the user's files, on the laptop or on `host`."""
        # ssh finds the home directory in /etc/passwd, whatever HOME says.
        files = shlex.quote(str(self.home / "etc"))
        script = f'for file in {files}/*; do mount --bind "$file" "/etc/${{file##*/}}"; done'
        private = ["/usr/bin/unshare", "--mount", "/bin/sh", "-ec", f'{script}; exec "$@"', "sh"]
        return [*(host or self.host).enter, *private, *map(str, words)]

    def _furnish(self, sandbox: Sandbox, user: str) -> None:
        key = self.home / ".ssh/id_ed25519"
        key.parent.mkdir(mode=0o700)
        keygen = tools.path("ssh") / "bin/ssh-keygen"
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (sandbox.directory / f"keys/{user}.keys").write_text(key.with_suffix(".pub").read_text())
        (self.home / "etc").mkdir()
        files = {
            "passwd": f"{user}:x:0:0::{self.home}:/bin/bash\n",
            "hosts": f"127.0.0.1 localhost\n{network.GATEWAY} {network.GATEWAY_NAME}\n",
            "resolv.conf": "nameserver 127.0.0.1\n",
        }
        for name, text in files.items():
            (self.home / "etc" / name).write_text(text)
