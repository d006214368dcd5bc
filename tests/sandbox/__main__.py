"""The sandbox's command line, which the Makefile calls."""

import argparse
import json
import os
import sys
from pathlib import Path

from . import ROOT, SandboxError, demo, fleet, stock_client
from .instance import FUNCTIONS, Sandbox
from .kube import read_manifests
from .processes import unwind_when_told_to_stop
from .triggers import Triggers
from .workers import Pool


def up(sandbox: Sandbox, args: argparse.Namespace) -> None:
    if args.fleet == "none":
        objects = []
    else:
        objects = read_manifests(Path(args.fleet)) if args.fleet else fleet.default()
    if unclear := [setting for setting in args.settings if "=" not in setting]:
        raise SandboxError(f"write the setting {unclear[0]!r} as NAME=value")
    sandbox.up(objects, dict(setting.split("=", 1) for setting in args.settings), args.profile)
    where = args.directory
    print(f"The sandbox is up, and logs to {where}/logs. Try: {where}/bin/gpu-dev avail")


def down(sandbox: Sandbox, _: argparse.Namespace) -> None:
    sandbox.down()


def invoke(sandbox: Sandbox, args: argparse.Namespace) -> None:
    require_running(sandbox)
    try:
        event = json.loads(Path(args.event).read_bytes()) if args.event else None
    except (OSError, ValueError) as error:
        raise SandboxError(f"cannot read the event in {args.event}: {error}") from error
    reply = sandbox.invoke(args.function, event)
    print(json.dumps(reply, indent=2))
    if isinstance(reply, dict) and reply.get("batchItemFailures"):
        raise SandboxError(f"some messages failed (see {sandbox.function(args.function).log})")


def run_triggers(sandbox: Sandbox, args: argparse.Namespace) -> None:
    pools = {name: Pool(sandbox.function(name)) for name in FUNCTIONS}
    Triggers(sandbox.aws, pools).run(schedules=args.schedules)


def run_client(sandbox: Sandbox, args: argparse.Namespace) -> None:
    require_running(sandbox)
    env = dict(os.environ)
    # A script that has sourced `env` and set up a scratch HOME of its own keeps its identity.
    if not (
        env.get("AWS_ENDPOINT_URL") == sandbox.aws.ministack
        and env.get("HOME") != sandbox.state["home"]
        and (Path.home() / ".config/gpu-dev/config.json").exists()
    ):
        user = env.get("SANDBOX_USER", "alice")
        env = stock_client.environment(sandbox.directory, sandbox.aws, user)
    program = stock_client.program(os.environ.get("SANDBOX_CLIENT", stock_client.LATEST))
    os.execve(program, [program, *args.arguments], env)


def run_demo(_: Sandbox, args: argparse.Namespace) -> None:
    demo.run(args.profile)


def require_running(sandbox: Sandbox) -> None:
    if not sandbox.processes.running():
        raise SandboxError(f"no sandbox is running in {sandbox.directory}: run `make up` first")


def main() -> None:
    parser = argparse.ArgumentParser(prog="sandbox", description=__doc__)
    parser.add_argument("--directory", type=Path, default=ROOT / ".sandbox")
    parser.add_argument("--profile", default="dev", help="the cargo profile of the binaries")
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("up")
    command.add_argument("--fleet", help="a file of Kubernetes objects, or none")
    command.add_argument("settings", nargs="*", metavar="NAME=value")
    command.set_defaults(run=up)

    commands.add_parser("down").set_defaults(run=down)
    commands.add_parser("demo").set_defaults(run=run_demo)

    command = commands.add_parser("invoke")
    command.add_argument("function", choices=FUNCTIONS, metavar="FN")
    command.add_argument("--event", help="a JSON file; by default, a scheduled event")
    command.set_defaults(run=invoke)

    command = commands.add_parser("gpu-dev")
    command.add_argument("arguments", nargs="*")
    command.set_defaults(run=run_client)

    command = commands.add_parser("triggers")
    command.add_argument("--no-schedules", dest="schedules", action="store_false")
    command.set_defaults(run=run_triggers)

    args = parser.parse_args()
    unwind_when_told_to_stop()
    try:
        args.run(Sandbox(args.directory), args)
    except SandboxError as error:
        sys.exit(f"sandbox: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


main()
