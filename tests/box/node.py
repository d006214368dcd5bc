"""Real nodes: containerd, a kubelet, kube-proxy and the CNI's bridge, each set in namespaces."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sandbox import Json, control_plane, fleet
from sandbox.instance import Sandbox
from sandbox.kube import is_ready

from . import debian, images, network
from .network import Host

GPU_TYPE = "t4"
SLICE = "h100-mig-1g"
DNS_SERVICE = "172.20.0.10"


@dataclass(frozen=True)
class Machine:
    name: str
    address: str
    pod_range: str


MACHINES = [Machine(f"node-{n}", f"198.18.0.1{n}", f"198.19.{n}.0/24") for n in (1, 2)]
WHOLE, SLICED = MACHINES

CONTAINERD = """
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/run/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_cgroup = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{programs}/usr/lib/cni"
conf_dir = "{directory}/cni"
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "healthzPort": 0,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "clusterDNS": [DNS_SERVICE],
    "clusterDomain": "cluster.local",
    "volumePluginDir": "/run/volume-plugins",
    "nodeStatusUpdateFrequency": "2s",
}
KUBE_PROXY = {
    "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
    "kind": "KubeProxyConfiguration",
    "mode": "nftables",
    "clientConnection": {"kubeconfig": "kubeconfig"},
    "oomScoreAdj": 0,
    # It would set this for the whole machine.
    "conntrack": {"maxPerCore": 0},
}


def start(sandbox: Sandbox, machine: Machine) -> None:
    host = Host.create(sandbox.processes, machine.name)
    Host().attach(host, machine.name, network.CONTROL_PLANE, machine.address)
    Host().run(f"ip route add {machine.pod_range} via {machine.address}")
    metadata = {"name": machine.name, "annotations": {"sandbox.gpuslice/kubelet": "real"}}
    sandbox.kube.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata})

    directory = _configure(sandbox, machine)
    command: list[str | Path] = [
        *host.enter,
        *("unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"),
        *("--kill-child", f"--wd={directory}", Path(__file__).with_name("node.sh")),
        *(machine.name, machine.address),
    ]
    sandbox.processes.start(machine.name, command, {"PATH": debian.search_path()})
    # runc removes a container's cgroups, which are the machine's, only if it deletes the container.
    runc = f"{debian.programs()}/usr/sbin/runc --root /run/containerd/runc/k8s.io"
    script = f"kill $(cat /run/kubelet.pid); {runc} list -q | xargs -n 1 {runc} delete -f"
    if process := sandbox.processes.find(machine.name):
        inside = [f"--target={process.pid}", f"--pid=/proc/{process.pid}/ns/pid_for_children"]
        farewell = ["/usr/bin/nsenter", *inside, "--mount", "/bin/sh", "-c", script]
        sandbox.processes.run_before_stopping(machine.name, farewell)


def wait_until_ready(sandbox: Sandbox, machine: Machine) -> None:
    sandbox.processes.wait_until(
        machine.name, lambda: is_ready(sandbox.kube.get("Node", machine.name) or {})
    )


def fit(
    sandbox: Sandbox, machine: Machine, gpu_type: str, slices: Mapping[str, int] | None = None
) -> None:
    """Gives the node make-believe GPUs, in place of any that it had."""

    def replacing(old: Json, new: Json) -> Json:
        stale = {name: None for name in old if name.startswith("nvidia.com/")}
        return stale | {name: new[name] for name in new if name.startswith("nvidia.com/")}

    kube, model = sandbox.kube, fleet.node(machine.name, gpu_type, slices=slices)
    old, labels = kube.get("Node", machine.name) or {}, model["metadata"]["labels"]
    devices = replacing(old["status"]["capacity"], model["status"]["capacity"])
    status = {"capacity": devices, "allocatable": devices}
    kube.patch("Node", machine.name, {"status": status}, status=True)
    labels = replacing(old["metadata"]["labels"], labels) | labels | {"gpuslice/gateway": "true"}
    kube.patch("Node", machine.name, {"metadata": {"labels": labels}})


def _configure(sandbox: Sandbox, machine: Machine) -> Path:
    directory = sandbox.directory / machine.name
    (directory / "cni").mkdir(parents=True)
    addresses = {"subnet": machine.pod_range, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "isGateway": True, "ipam": {"type": "host-local", **addresses}}
    kubeconfig = control_plane.kubeconfig(sandbox.directory).read_text()
    files = {
        "cni/pods.conflist": json.dumps(
            {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
        ),
        "containerd.toml": CONTAINERD.format(
            pause=images.PAUSE, programs=debian.programs(), directory=directory
        ),
        "kubelet.json": json.dumps(KUBELET),
        "kube-proxy.json": json.dumps(KUBE_PROXY),
        "kubeconfig": kubeconfig.replace("//127.0.0.1:", f"//{network.CONTROL_PLANE}:"),
    }
    for name, text in files.items():
        (directory / name).write_text(text)
    for archive in images.ARCHIVES:
        os.link(sandbox.directory / archive, directory / archive)
    return directory
