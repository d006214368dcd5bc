"""Installs pinned tools into a cache outside the checkout, without root.

    tools.py                        install every set that the sandbox and the tests use
    tools.py path NAME              install one of those sets and print its prefix
    tools.py conda NAME SPEC...     the same for your own conda-forge packages
    tools.py pip NAME SPEC...       the same for your own PyPI packages

A prefix is named after its pins, so checkouts with different pins share the cache safely.
This file runs on the system's Python 3, before anything is installed: standard library only.
"""

from __future__ import annotations

import argparse
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuslice"
REQUIREMENTS = Path(__file__).parent / "requirements"
RATTLER = "py-rattler==0.30.0"
CONDA_SETS = {
    "python": ["python=3.12.15", "uv=0.12.21"],
    "kubernetes": ["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16"],
    "ssh": ["openssh=10", "rsync=3.4"],
    "shellcheck": ["shellcheck=0.11.0"],
}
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
        base = path("python") / "bin"
        uv: list[str | Path] = [base / "uv", "--quiet", "--cache-dir", CACHE / "uv"]
        _run(*uv, "venv", "--python", base / "python", prefix)
        _run(*uv, "pip", "install", "--compile-bytecode", "--python", prefix, *specs)

    return once(name, [*CONDA_SETS["python"], *specs], install)


def path(name: str) -> Path:
    """The prefix of one of the project's own sets, installed first if need be."""
    if name in CONDA_SETS:
        return conda(name, CONDA_SETS[name])
    lines = (REQUIREMENTS / f"{name}.txt").read_text().splitlines()
    return pip(name, [line for line in lines if line and not line.startswith("#")])


def main() -> None:
    sets = [*CONDA_SETS, *sorted(file.stem for file in REQUIREMENTS.glob("*.txt"))]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("path").add_argument("name", choices=sets)
    installers = {"conda": conda, "pip": pip}
    for installer in installers:
        command = commands.add_parser(installer)
        command.add_argument("name")
        command.add_argument("specs", nargs="+")
    args = parser.parse_args()
    try:
        if args.command == "path":
            print(path(args.name))
        elif args.command:
            print(installers[args.command](args.name, args.specs))
        else:
            for name in sets:
                path(name)
    except subprocess.CalledProcessError:
        sys.exit("Installing failed, as shown above. It needs PyPI and conda-forge; run it again.")


if __name__ == "__main__":
    main()
