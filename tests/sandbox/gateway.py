"""The SSH gateway's host key and, where nodes are simulated, one real replica on loopback.

Simulated boxes have made-up addresses. A gateway on loopback cannot send to those, and answers
that the box is silent.
"""

from collections.abc import Mapping
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from . import control_plane
from .processes import Processes

PORTS = ("gateway", "gateway-health")
KEY_FILE = "gateway-key"


def write_host_key(directory: Path) -> str:
    """Returns the public key."""
    key, encoding = Ed25519PrivateKey.generate(), serialization.Encoding
    private = key.private_bytes(
        encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    (directory / KEY_FILE).write_bytes(private)
    public = key.public_key().public_bytes(encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    return public.decode()


def start(processes: Processes, program: Path, ports: Mapping[str, int], namespace: str) -> None:
    command: list[str | Path] = [
        program,
        f"--listen=127.0.0.1:{ports['gateway']}",
        f"--health-port={ports['gateway-health']}",
        f"--host-key={KEY_FILE}",
        f"--namespace={namespace}",
    ]
    kubeconfig = control_plane.kubeconfig(processes.directory, "gateway")
    processes.start("gateway", command, {"KUBECONFIG": str(kubeconfig)})
