"""Installs pinned tools from conda-forge and PyPI into a cache outside the checkout, without root.

A prefix is named after its pins, so checkouts with different pins share the cache safely.
This file runs on the system's Python 3, before anything is installed: standard library only.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuslice"
RATTLER = "py-rattler==0.30.0"
PYTHON = ["python=3.12.15", "uv=0.12.21"]
CONDA_INSTALL = """
import asyncio, os, sys
from pathlib import Path
from rattler import VirtualPackage, install, solve

async def main(prefix, cache, *specs):
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, cache_dir=Path(cache), show_progress=False)

asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # rattler's threads can crash the interpreter as it shuts down
"""


def _run(*command: str | Path) -> None:
    # Standard output is kept for the prefix, which callers capture.
    subprocess.run(command, check=True, stdout=sys.stderr, stdin=subprocess.DEVNULL)


def once(name: str, pins: Sequence[str], install: Callable[[Path], None]) -> Path:
    """The prefix for these pins, which `install` fills if no process has done so yet."""
    digest = hashlib.sha256("\n".join(pins).encode()).hexdigest()[:10]
    prefix = CACHE / "tools" / f"{name}-{digest}"
    done = prefix / ".installed"
    if not done.exists():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{prefix}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                print(f"Installing {name} into {prefix}", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted run left
                install(prefix)
                done.touch()
    return prefix


def _install_rattler(prefix: Path) -> None:
    _run(sys.executable, "-m", "venv", prefix)
    _run(prefix / "bin/pip", "install", "--quiet", RATTLER)


def conda(name: str, specs: Sequence[str]) -> Path:
    def install(prefix: Path) -> None:
        python = once("rattler", [RATTLER], _install_rattler) / "bin/python"
        _run(python, "-c", CONDA_INSTALL, prefix, CACHE / "conda", *specs)

    return once(name, specs, install)


def pip(name: str, specs: Sequence[str]) -> Path:
    def install(prefix: Path) -> None:
        base = conda("python", PYTHON) / "bin"
        uv: list[str | Path] = [base / "uv", "--quiet", "--cache-dir", CACHE / "uv"]
        _run(*uv, "venv", "--python", base / "python", prefix)
        _run(*uv, "pip", "install", "--compile-bytecode", "--python", prefix, *specs)

    return once(name, [*PYTHON, *specs], install)
