"""A real kubelet and containerd, joined to a sandbox's cluster in namespaces of their own."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandbox import SandboxError, aws, control_plane, tools
from sandbox.instance import NAMESPACE, Sandbox
from sandbox.kube import is_ready
from sandbox.processes import free_ports, wait_for

from . import debian, images

# A kubelet accepts a loopback address for its node only if that is its name.
NAME = "127.0.0.1"
GPU_TYPE = "t4"
GPUS = 4
# There is no cluster DNS, so the hosts of one multinode group are written into every box.
PEERS = {"aaaa0000": "127.0.0.1", "bbbb1111": "127.0.0.2"}
PEER_ALIASES = [
    {"ip": address, "hostnames": [f"gpu-dev-{prefix}-{rank}-headless.gpu-dev.svc.cluster.local"]}
    for rank, (prefix, address) in enumerate(PEERS.items())
]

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
    "address": "127.0.0.1",
    "healthzPort": 0,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "volumePluginDir": "/run/volume-plugins",
    "nodeStatusUpdateFrequency": "2s",
}


@contextmanager
def running(sandbox: Sandbox) -> Iterator[None]:
    """A Ready node with make-believe GPUs."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SandboxError("boxes listen on every interface: run these tests with `make test-box`")
    kube = sandbox.kube
    metadata = {
        "name": NAME,
        "labels": {"GpuType": GPU_TYPE, "topology.kubernetes.io/zone": aws.ZONES[0]},
        "annotations": {"sandbox.gpuslice/kubelet": "real"},
    }
    kube.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
    _start(sandbox)
    try:
        sandbox.processes.wait_until("real-node", lambda: is_ready(kube.get("Node", NAME) or {}))
        gpus = {"nvidia.com/gpu": str(GPUS)}
        kube.patch("Node", NAME, {"status": {"capacity": gpus, "allocatable": gpus}}, status=True)
        yield
    finally:
        try:
            _drain(sandbox)
        finally:
            sandbox.processes.stop("real-node")


def _drain(sandbox: Sandbox) -> None:
    """runc removes a pod's cgroups, which are the machine's, only if it is deleted as usual."""
    sandbox.stop_functions()
    sandbox.kube.delete("Pod", namespace=NAMESPACE)
    wait_for("the pods to go", lambda: not sandbox.kube.list("Pod", NAMESPACE))


def _start(sandbox: Sandbox) -> None:
    directory, programs = sandbox.directory / "real-node", debian.programs()
    (directory / "cni").mkdir(parents=True)
    network = {"cniVersion": "0.3.1", "name": "none", "plugins": [{"type": "loopback"}]}
    (directory / "cni/none.conflist").write_text(json.dumps(network))
    (directory / "containerd.toml").write_text(
        CONTAINERD.format(pause=images.PAUSE, programs=programs, directory=directory)
    )
    (directory / "kubelet.json").write_text(json.dumps(KUBELET | free_ports("port")))
    images.write_all(directory, debian.jupyter() / "bin")

    folders = [programs / "usr/bin", programs / "usr/sbin", tools.path("kubernetes") / "bin"]
    command: list[str | Path] = [
        *("unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"),
        *("--kill-child", f"--wd={directory}", Path(__file__).with_name("node.sh")),
        f"--kubeconfig={control_plane.kubeconfig(sandbox.directory)}",
        f"--hostname-override={NAME}",
    ]
    path = ":".join([*map(str, folders), "/usr/sbin:/usr/bin:/sbin:/bin"])
    sandbox.processes.start("real-node", command, {"PATH": path})
