"""One sandbox. All its state is in a directory, so any process can pick it up from there."""

import contextlib
import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from . import ROOT, Json, SandboxError, aws, control_plane, fleet, tools
from .kube import Kube, is_ready
from .processes import Processes, free_ports, is_listening, wait_for
from .triggers import scheduled_event
from .workers import Function, Pool

FUNCTIONS: list[str] = list(aws.TRIGGERS["functions"])
NAMESPACE = "gpu-dev"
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
# What `reset` removes, users before what they use. None stands for every namespace.
DISPOSABLE = [
    *((kind, None) for kind in ("Pod", "ResourceClaim", "PersistentVolumeClaim", "VolumeSnapshot")),
    *((kind, NAMESPACE) for kind in ("Service", "Secret", "ConfigMap", "NetworkPolicy")),
    ("ConfigMap", "gpu-operator"),
    *((kind, None) for kind in ("VolumeAttachment", "PersistentVolume", "VolumeSnapshotContent")),
    *((kind, None) for kind in ("ResourceSlice", "Node")),
]

Settings = Mapping[str, str]


class Sandbox:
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
        self.start_backends(profile)
        try:
            self.aws.provision()
            self.add(objects)
            self.start_functions(settings)
            self.invoke("availability-updater")
        except BaseException:
            self.down()
            raise

    def start_backends(self, profile: str = "dev") -> None:
        """Starts Kubernetes, the node side and the emulators: no nodes, tables or functions."""
        self._claim_directory(profile)
        processes, ports = self.processes, self.state["ports"]
        try:
            control_plane.start_storage(processes, ports)
            control_plane.start_api_server(processes, ports, [*FUNCTIONS, "operator"])
            self.aws.start(processes)
            processes.wait_until("kube-apiserver", self.kube.is_serving)
            control_plane.install(self.kube)
            control_plane.start_controllers(processes, self.kube)
            command: list[str | Path] = [
                self.binary("gpuslice-node-side"),
                f"--state={self.directory}",
                f"--kubelet-port={ports['kubelet']}",
                f"--keys-port={ports['node-side']}",
            ]
            admin = str(control_plane.kubeconfig(self.directory))
            processes.start("node-side", command, {"KUBECONFIG": admin, "PATH": os.defpath})
            for name in (*aws.PORTS, "node-side"):
                processes.wait_until(name, partial(is_listening, ports[name]))
            self._write_commands()
            self._write_env()
        except BaseException:
            self.down()
            raise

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

    def stop_functions(self) -> None:
        """Disconnects the triggers once the invocations in flight are done. Messages then wait."""
        self.processes.stop("triggers", grace_seconds=60)

    def down(self) -> None:
        """Stops every process. The logs stay until the next start."""
        for name in self.processes.running():
            self.processes.stop(name)
        if self._state_file.exists():
            (self.directory / "env").unlink(missing_ok=True)

    def add(self, objects: Iterable[Json]) -> None:
        """Creates objects, with an Auto Scaling group for each `gpuslice/group` label on Nodes."""
        objects = list(objects)
        nodes = [item for item in objects if item["kind"] == "Node"]
        groups: dict[str, list[Json]] = {}
        for node in nodes:
            if group := node["metadata"].get("labels", {}).get(fleet.GROUP_LABEL):
                groups.setdefault(group, []).append(node)
        for group, members in groups.items():
            labels = members[0]["metadata"]["labels"]
            zone = labels.get("topology.kubernetes.io/zone", aws.ZONES[0])
            instances = self.aws.create_group(group, labels.get("GpuType", ""), len(members))
            for node, instance in zip(members, instances, strict=True):
                node.setdefault("spec", {}).setdefault("providerID", f"aws:///{zone}/{instance}")
        for item in objects:
            self._identify_owners(item["metadata"])
            item["metadata"].pop("resourceVersion", None)  # as `kubectl get -o yaml` leaves it
            (self.kube.apply if item["kind"] == "Namespace" else self.kube.create)(item)
        # The stand-in kubelet leaves alone a node that is steered or brings its own conditions.
        awaited = {
            node["metadata"]["name"]
            for node in nodes
            if not node.get("status", {}).get("conditions")
            and "sandbox.gpuslice/kubelet" not in json.dumps(node["metadata"])
        }
        self.processes.wait_until(
            "node-side",
            lambda: (
                awaited <= {n["metadata"]["name"] for n in self.kube.list("Node") if is_ready(n)}
            ),
        )

    def reset(self) -> None:
        """Back to an empty cluster and empty AWS resources, with the triggers disconnected."""
        self.processes.stop("triggers")
        self.configure({})
        self.aws.erase()
        self.aws.provision()
        shutil.rmtree(self.directory / "homes", ignore_errors=True)
        if not self.processes.find("kube-apiserver"):
            self.start_api_server_again()
        wait_for("the cluster to empty", lambda: not self._delete_disposable_objects())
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
            "IMAGE": "example.invalid/gpuslice/devbox:sandbox",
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

    def _identify_owners(self, metadata: Json) -> None:
        """Fills in the UIDs of owners given by name, since only the API server knows them."""
        for owner in metadata.get("ownerReferences", []):
            namespace = metadata.get("namespace", "default")
            if "uid" not in owner and (
                found := self.kube.get(owner["kind"], owner["name"], namespace)
            ):
                owner["uid"] = found["metadata"]["uid"]

    def _delete_disposable_objects(self) -> bool:
        """Returns whether there were any."""
        found = False
        for kind, only_namespace in DISPOSABLE:
            items = self.kube.list(kind, only_namespace or "") if self.kube.serves(kind) else []
            found = found or bool(items)
            for namespace in {item["metadata"].get("namespace", "") for item in items}:
                self.kube.delete(kind, namespace=namespace, at_once=True)
            for metadata in (item["metadata"] for item in items):
                if metadata.get("finalizers"):
                    name, namespace = metadata["name"], metadata.get("namespace", "")
                    with contextlib.suppress(SandboxError):  # it went by itself
                        self.kube.patch(kind, name, {"metadata": {"finalizers": None}}, namespace)
        return found

    def _claim_directory(self, profile: str) -> None:
        directory = self.directory
        if self.processes.running():
            raise SandboxError(f"a sandbox is running in {directory}: run `make down` first")
        if self._state_file.exists():
            shutil.rmtree(directory)
        elif directory.exists() and any(directory.iterdir()):
            raise SandboxError(f"{directory} holds other files: give SANDBOX a new directory")
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o700)
        for folder in ("bin", "keys", "logs", "run", "tmp"):
            (directory / folder).mkdir()
        target = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
        state = {
            "ports": free_ports(*control_plane.PORTS, *aws.PORTS, "kubelet", "node-side"),
            "binaries": str(target / ("debug" if profile == "dev" else profile)),
            "home": os.environ.get("HOME"),
            "settings": {},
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
