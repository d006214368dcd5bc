"""The pinned tools that the sandbox and the tests use.

    tools.py           install all of them
    tools.py NAME      install one set and print its prefix

This file runs on the system's Python 3, before anything is installed: standard library only.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "infra"))
from toolchain import CACHE, PYTHON, conda, once, pip

__all__ = ["CACHE", "conda", "once", "path", "pip"]

REQUIREMENTS = Path(__file__).parent / "requirements"
CONDA_SETS = {
    "python": PYTHON,
    "kubernetes": ["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16"],
    "ssh": ["openssh=10", "rsync=3.4"],
    "shellcheck": ["shellcheck=0.11.0"],
}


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
    parser.add_argument("name", nargs="?", choices=sets)
    name = parser.parse_args().name
    try:
        if name:
            print(path(name))
        else:
            for each in sets:
                path(each)
    except subprocess.CalledProcessError:
        sys.exit("Installing failed, as shown above. It needs PyPI and conda-forge; run it again.")


if __name__ == "__main__":
    main()
