"""Builds the last release's own binaries from the repository's history, once, into the cache."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from sandbox import ROOT, tools
from sandbox.instance import FUNCTIONS

# The release that wrote ledger format 1.
COMMIT = "2696862"
PROGRAMS = [*FUNCTIONS, "gpuslice"]


def is_in_history() -> bool:
    found = subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True)
    return found.returncode == 0


def binaries() -> Path:
    def install(prefix: Path) -> None:
        with tempfile.TemporaryDirectory() as source:
            archive = subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT)
            subprocess.run(["tar", "--extract"], input=archive, cwd=source, check=True)
            build = ["cargo", "build", "--locked", "--quiet", *(f"-p{name}" for name in PROGRAMS)]
            env = os.environ | {"CARGO_TARGET_DIR": f"{source}/target", "CARGO_INCREMENTAL": "0"}
            subprocess.run(build, cwd=source, env=env, check=True)
            prefix.mkdir()
            for name in PROGRAMS:
                shutil.copy(f"{source}/target/debug/{name}", prefix)

    return tools.once("release", [COMMIT], install)


if __name__ == "__main__" and is_in_history():
    binaries()
