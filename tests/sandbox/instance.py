"""One sandbox. All its state is in a directory, so any process can pick it up from there."""

import contextlib
import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from . import ROOT, Json, SandboxError, aws, contents, control_plane, fleet, gateway, tools
from .kube import Kube
from .processes import Processes, free_ports, is_listening, wait_for
from .triggers import scheduled_event
from .workers import Function, Pool

FUNCTIONS: list[str] = list(aws.TRIGGERS["functions"])
NAMESPACE = "gpu-dev"
TARGET_DIR = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
USER_ROLE = "AROASANDBOX"
WAIT_SECONDS = {
    "STARTUP": 5,
    "GRACE": 1,
    "UNSCHEDULABLE": 20,
    "IMAGE_PULL": 5,
    "GROUP": 20,
    "PREPARING": 300,
    "NODE_LOSS": 5,
    "LEASE": 5,
    "RESLICE": 10,
    "RESLICE_DEADLINE": 60,
    "CONFIG_LAG": 2,
    "IDLE_NODE": 30,
    "SNAPSHOT_RETRY": 2,
}

Settings = Mapping[str, str]


class Sandbox:
    has_real_nodes = False

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.processes = Processes(self.directory)
        self._state_file = self.directory / "sandbox.json"

    @property
    def state(self) -> Json:
        if not self._state_file.exists():
            raise SandboxError(f"there is no sandbox in {self.directory}: run `make up` first")
        return dict(json.loads(self._state_file.read_text()))

    @cached_property
    def aws(self) -> aws.Aws:
        return aws.Aws(self.state["ports"])

    @cached_property
    def kube(self) -> Kube:
        return Kube(control_plane.kubeconfig(self.directory))

    def up(
        self, objects: Iterable[Json] = (), settings: Settings | None = None, profile: str = "dev"
    ) -> None:
        """Starts everything, with `objects` in the cluster. A failure leaves nothing running."""
        objects = list(objects)
        with self._starting(profile):
            self.aws.provision()
            contents.create_groups(self.aws, objects)
            self._finish_cluster()
            self._create(objects)
            self.start_functions(settings)
            self.invoke("availability-updater")

    def start_backends(self, profile: str = "dev") -> None:
        """Starts Kubernetes, the node side and the emulators: no nodes, tables or functions."""
        with self._starting(profile):
            self._finish_cluster()

    def start_functions(self, settings: Settings | None = None, *, schedules: bool = True) -> None:
        """(Re)connects the triggers to cold functions, with `settings` over the sandbox's own."""
        self.stop_functions()
        self.configure(settings or {})
        command = [*self._own_command(), "triggers", *([] if schedules else ["--no-schedules"])]
        self.processes.start("triggers", command, {"PYTHONPATH": str(ROOT / "tests")})

    def configure(self, settings: Settings) -> None:
        """Sets the variables, over the sandbox's own, of every function started from now on."""
        self._state_file.write_text(json.dumps(self.state | {"settings": dict(settings)}))
        self._write_env()

    def use_binaries(self, folder: Path) -> None:
        """Has every function and command that is started from now on come from this folder."""
        self._state_file.write_text(json.dumps(self.state | {"binaries": str(folder)}))

    def stop_functions(self) -> None:
        """Disconnects the triggers once the invocations in flight are done. Messages then wait."""
        self.processes.stop("triggers", grace_seconds=60)

    def down(self) -> None:
        """Stops every process. The logs stay until the next start."""
        for name in self.processes.running():
            self.processes.stop(name)
        if self._is_ours():
            (self.directory / "env").unlink(missing_ok=True)

    def add(self, objects: Iterable[Json]) -> None:
        """Creates objects, with an Auto Scaling group for each `gpuslice/group` label on Nodes."""
        objects = list(objects)
        contents.create_groups(self.aws, objects)
        self._create(objects)

    def reset(self) -> None:
        """Back to an empty cluster and empty AWS resources, with the triggers disconnected."""
        self.processes.stop("triggers")
        self.configure({})
        self.aws.erase()
        self.aws.provision()
        shutil.rmtree(self.directory / "homes", ignore_errors=True)
        if not self.processes.find("kube-apiserver"):
            self.start_api_server_again()
        wait_for("the cluster to empty", lambda: not contents.delete_all(self.kube, NAMESPACE))
        control_plane.install(self.kube)

    def start_api_server_again(self) -> None:
        self.processes.start_again("kube-apiserver")
        self.processes.wait_until("kube-apiserver", self.kube.is_serving)

    def binary(self, name: str) -> Path:
        binary = Path(self.state["binaries"]) / name
        if not binary.exists():
            raise SandboxError(f"{binary} is missing: run `make build`")
        return binary

    def environment(self, identity: str = "admin") -> dict[str, str]:
        """Endpoints, fake keys and settings, with the Kubernetes rights of `identity`."""
        settings = {
            "PREFIX": aws.PREFIX,
            "QUEUE_BASE_URL": self.aws.queue_base_url,
            "GROUP_PREFIX": fleet.GROUP_PREFIX,
            "USER_ROLES": USER_ROLE,
            "DELEGATES": aws.ACCOUNT,
            "GITHUB_URL": f"http://127.0.0.1:{self.state['ports']['node-side']}",
            "GATEWAY": f"127.0.0.1:{self.state['ports']['gateway']}",
            "GATEWAY_HOST_KEY": self.state["gateway_key"],
            "IMAGE": "example.invalid/gpuslice/devbox:sandbox",
            "RESTORE_STORAGE_CLASS": "gpuslice-disk-restore",
            "DISK_CONTENTS_BUCKET": aws.name("disk-contents"),
            **{f"{wait}_SECONDS": str(seconds) for wait, seconds in WAIT_SECONDS.items()},
        }
        return {
            **self.aws.environment(),
            "KUBECONFIG": str(control_plane.kubeconfig(self.directory, identity)),
            **{f"GPUSLICE_{name}": value for name, value in settings.items()},
            **self.state["settings"],
        }

    def function(self, name: str, settings: Settings | None = None) -> Function:
        env = self.environment(name) | dict(settings or {})
        return Function(name, self.binary(name), env, self.processes.logs / f"{name}.log")

    def invoke(self, name: str, event: object = None, settings: Settings | None = None) -> Any:
        """Runs a function once in a new process, by default as its schedule would."""
        with Pool(self.function(name, settings)) as pool:
            return pool.invoke(scheduled_event() if event is None else event)

    @contextlib.contextmanager
    def _starting(self, profile: str) -> Iterator[None]:
        """Yields once AWS answers, while the API server, which takes longest, is still starting."""
        self._claim_directory(profile)
        processes, ports = self.processes, self.state["ports"]
        try:
            self.aws.start(processes)
            control_plane.start_storage(processes, ports)
            control_plane.start_api_server(
                processes, ports, [*FUNCTIONS, "operator"], self.has_real_nodes
            )
            for name in aws.PORTS:
                processes.wait_until(name, partial(is_listening, ports[name]))
            yield
        except BaseException:
            self.down()
            raise

    def _finish_cluster(self) -> None:
        processes, ports = self.processes, self.state["ports"]
        processes.wait_until("kube-apiserver", self.kube.is_serving)
        control_plane.install(self.kube)
        command: list[str | Path] = [
            self.binary("gpuslice-node-side"),
            f"--state={self.directory}",
            f"--kubelet-port={ports['kubelet']}",
            f"--keys-port={ports['node-side']}",
        ]
        admin = str(control_plane.kubeconfig(self.directory))
        processes.start("node-side", command, {"KUBECONFIG": admin, "PATH": os.defpath})
        if not self.has_real_nodes:
            gateway.start(processes, self.binary("gpuslice-gateway"), ports, NAMESPACE)
        control_plane.start_controllers(processes, self.kube, self.has_real_nodes)
        processes.wait_until("node-side", partial(is_listening, ports["node-side"]))
        self._write_commands()
        self._write_env()

    def _create(self, objects: list[Json]) -> None:
        contents.create_objects(self.kube, objects)
        self.processes.wait_until("node-side", lambda: contents.nodes_are_ready(self.kube, objects))

    def _is_ours(self) -> bool:
        """Whether a sandbox made the directory. Other programs write a sandbox.json too."""
        return self._state_file.exists() and self.processes.records.is_dir()

    def _claim_directory(self, profile: str) -> None:
        directory = self.directory
        if self.processes.running():
            raise SandboxError(f"a sandbox is running in {directory}: run `make down` first")
        if self._is_ours():
            shutil.rmtree(directory)
        elif directory.exists() and any(directory.iterdir()):
            raise SandboxError(f"{directory} holds other files: give SANDBOX a new directory")
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o700)
        for folder in ("bin", "keys", "logs", "run", "tmp"):
            (directory / folder).mkdir()
        state = {
            "ports": free_ports(
                *control_plane.PORTS, *aws.PORTS, *gateway.PORTS, "kubelet", "node-side"
            ),
            "binaries": str(TARGET_DIR / ("debug" if profile == "dev" else profile)),
            "home": os.environ.get("HOME"),
            "settings": {},
            "gateway_key": gateway.write_host_key(directory),
        }
        self._state_file.write_text(json.dumps(state))
        for cached in ("aws", "kube"):
            vars(self).pop(cached, None)

    def _own_command(self) -> list[str]:
        return [sys.executable, "-m", "sandbox", f"--directory={self.directory}"]

    def _write_commands(self) -> None:
        commands = self.directory / "bin"
        (commands / "kubectl").symlink_to(tools.path("kubernetes") / "bin/kubectl")
        (commands / "gpuslice").symlink_to(Path(self.state["binaries"]) / "gpuslice")
        # The tools stay where they are, whatever the caller's HOME.
        places = [f"PYTHONPATH={ROOT / 'tests'}", f"XDG_CACHE_HOME={tools.CACHE.parent}"]
        run = shlex.join(["env", *places, *self._own_command(), "gpu-dev"])
        (commands / "gpu-dev").write_text(f'#!/bin/sh\nexec {run} -- "$@"\n')
        (commands / "gpu-dev").chmod(0o755)

    def _write_env(self) -> None:
        config = self.directory / "aws-config"
        config.write_text(f"[default]\nregion = {aws.REGION}\n")
        variables = {
            **self.environment(),
            # These hide whatever the user's shell holds of their own.
            "AWS_PROFILE": "default",
            "AWS_CONFIG_FILE": str(config),
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_SESSION_TOKEN": "",
            "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
            "KUBECACHEDIR": str(self.directory / "tmp/kubectl"),
        }
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
        path = f'export PATH={shlex.quote(str(self.directory / "bin"))}:"$PATH"\n'
        (self.directory / "env").write_text("".join([*lines, path]))
