"""A local gpuslice: real functions and Kubernetes, emulated AWS, simulated nodes."""

from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SCHEMA = ROOT / "infra/schema"

Json = dict[str, Any]


class SandboxError(Exception):
    """A failure whose message is all that the user needs."""
