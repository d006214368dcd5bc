"""The simulated node side does what docs/sandbox.md says, so that other tests can rely on it."""

import subprocess

import pytest

from sandbox import SandboxError, fleet
from sandbox.control_plane import kubeconfig
from sandbox.kube import Kube, is_ready


def kubectl(service, command, stdin=None):
    return subprocess.run(
        f". ./env && kubectl {command}",
        shell=True,
        cwd=service.sandbox.directory,
        input=stdin,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout


def job(service, name="job"):
    return service.kube.get("Pod", name, "default")


def test_a_node_made_with_kubectl_runs_pods_and_serves_logs_and_exec(service):
    node = "{apiVersion: v1, kind: Node, metadata: {name: plain}, status: {capacity: {cpu: '4'}}}"
    kubectl(service, "create -f -", "---\n" + node)
    kubectl(service, "run job --image=example.invalid/job")

    service.wait("the pod to be ready", lambda: is_ready(job(service)))
    assert service.kube.get("Node", "plain")["status"]["allocatable"]["cpu"] == "4"
    assert "Server listening on" in kubectl(service, "logs job")
    assert kubectl(service, "exec job -- anything") == ""

    service.kube.delete("Pod", "job", "default")
    service.wait("the pod to go", lambda: not job(service))


@pytest.mark.parametrize(
    ("key", "value", "state"),
    [
        ("start-delay", 3600, "ContainerCreating"),
        ("pods", "image-pull-failure", "ImagePullBackOff"),
        ("pods", "never-ready", "running"),
    ],
)
def test_a_steered_node_holds_its_pods_until_it_is_let_go(service, key, value, state):
    node = fleet.node("a", "t4", annotations={f"sandbox.gpuslice/{key}": str(value)})
    service.sandbox.add([node, fleet.pod("job", "a", {})])

    service.wait(state, lambda: state in str(job(service)["status"].get("containerStatuses")))
    assert not is_ready(job(service))

    service.steer("a", key, None)
    service.wait("the pod to be ready", lambda: is_ready(job(service)))


def test_a_lost_node_keeps_its_deleted_pods_until_it_is_back(service):
    service.sandbox.add([fleet.node("a", "t4"), fleet.pod("job", "a", {})])
    service.wait("the pod to be ready", lambda: is_ready(job(service)))

    service.steer("a", "kubelet", "lost")
    service.wait("the node to be lost", lambda: not is_ready(service.kube.get("Node", "a")))
    service.wait("the pod to be unready", lambda: not is_ready(job(service)))
    service.kube.delete("Pod", "job", "default")
    assert job(service)["metadata"]["deletionTimestamp"]

    service.steer("a", "kubelet", None)
    service.wait("the node to be back", lambda: is_ready(service.kube.get("Node", "a")))
    service.wait("the pod to go", lambda: not job(service))
    taints = service.kube.get("Node", "a")["spec"]["taints"]
    assert [taint["key"] for taint in taints] == ["nvidia.com/gpu"]


def test_the_key_server_has_a_key_for_everyone_but_nokeys(service):
    alice, bob, nokeys = map(service.github_key, ("alice", "bob", "nokeys"))

    assert alice.startswith("ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI")
    assert alice != bob
    assert nokeys == ""


def test_a_function_has_only_the_rights_of_its_role(service):
    updater = Kube(kubeconfig(service.sandbox.directory, "availability-updater"))

    assert updater.list("Node") == []
    with pytest.raises(SandboxError, match="forbidden"):
        updater.list("Secret", "gpu-dev")
