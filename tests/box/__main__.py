"""The command line of the sandbox with real nodes. It runs inside the sandbox's network."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from sandbox import ROOT, SandboxError, tools
from sandbox.processes import unwind_when_told_to_stop

from . import bench, network, node
from .instance import BoxSandbox
from .laptop import Laptop


def up(sandbox: BoxSandbox, args: argparse.Namespace) -> None:
    sandbox.start(args.profile)
    try:
        sandbox.serve()
    except BaseException:
        sandbox.down()
        raise
    print(f"""The sandbox is up, with two real nodes. For a shell in a box:
  {args.directory}/bin/gpu-dev reserve --gpu-type {node.SLICE} --gpus 1 --hours 1 --disk none
For a shell on a user's machine, which has ssh, gpu-dev and gpuslice:
  {args.directory}/bin/laptop""")


def run_on_laptop(sandbox: BoxSandbox, args: argparse.Namespace) -> None:
    laptop = Laptop(sandbox, os.environ.get("SANDBOX_USER", "alice"))
    if laptop.is_new:
        setup = laptop.command("gpuslice", "setup")
        subprocess.run(setup, env=laptop.variables, check=True, capture_output=True)
    command = laptop.command(*(args.words or ["bash", "--norc"]))
    os.execve(command[0], command, laptop.variables | {"PS1": r"\u@laptop \W\$ "})


def run_as_operator(sandbox: BoxSandbox, args: argparse.Namespace) -> None:
    laptop = Laptop(sandbox, "operator")
    variables = sandbox.environment("operator") | {"PATH": f"{tools.path('ssh')}/bin:{os.defpath}"}
    command = laptop.command(*args.words, host=network.Host())
    os.execve(command[0], command, variables)


def main() -> None:
    parser = argparse.ArgumentParser(prog="box", description=__doc__)
    parser.add_argument("--directory", type=Path, default=ROOT / ".sandbox")
    parser.add_argument("--profile", default="dev", help="the cargo profile of the functions")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("up").set_defaults(run=up)
    commands.add_parser("bench").set_defaults(run=lambda _, args: bench.run(args.profile))
    for name, run in {"laptop": run_on_laptop, "operator": run_as_operator}.items():
        command = commands.add_parser(name)
        command.add_argument("words", nargs="*")
        command.set_defaults(run=run)

    args = parser.parse_args()
    unwind_when_told_to_stop()
    try:
        args.run(BoxSandbox(args.directory), args)
    except SandboxError as error:
        sys.exit(f"sandbox: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


main()
