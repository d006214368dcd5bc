"""The gateway's two replicas, behind a stand-in for its load balancer."""

import json
import subprocess
import time

import pytest

from box import balancer, images, network, node
from box.instance import GATEWAY_NAMESPACE
from sandbox.instance import NAMESPACE
from sandbox.kube import is_ready

NO_DISK = ("-h", "2", "--disk", "none")


def forward(users, target):
    """Asks the gateway itself for a tunnel, and returns all that ssh prints."""
    options = ["-o", "StrictHostKeyChecking=accept-new", "-W", target]
    done = users.attempt("ssh", *options, network.GATEWAY_NAME)
    return done.stdout + done.stderr


def assert_answers(terminal):
    terminal.sendline("echo $((6 * 7))")
    terminal.expect_exact("42")


def serving(users):
    pods = users.sandbox.gateway_pods()
    return [pod for pod in pods if is_ready(pod) and "deletionTimestamp" not in pod["metadata"]]


def test_only_port_22_of_a_live_box_is_served(users):
    box, ended = users.reserve_box(*NO_DISK), users.reserve_box(*NO_DISK)
    # It is named as a box is, and answers on port 22.
    listener = ["/opt/gpuslice/bin/nc", "-ll", "-p", "22", "-e", "/opt/gpuslice/bin/echo", "open"]
    container = {"name": "main", "image": images.DEFAULT, "command": listener}
    metadata = {"name": "gpu-dev-0badbeef", "namespace": NAMESPACE}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    users.kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    try:
        other = users.wait("a pod", lambda: users.pod("0badbeef")["status"].get("podIP"))
        box.wait_until(f"/opt/gpuslice/bin/nc {other} 22 </dev/null | grep -q open")
        ended.cancel()

        assert "SSH-2.0-OpenSSH" in forward(users, f"{box.name}:22")
        for target, reason in {
            f"{ended.name}:22": f"no live box is named {ended.name}",
            f"{box.name}:8888": "only to port 22",
            "gpu-dev-0badbeef:22": "no live box is named",
            f"{other}:22": "only to boxes",
            f"{box.row['pod_ip']}:22": "only to boxes",
        }.items():
            assert reason in forward(users, target)
        assert "has no shell" in users.attempt("ssh", network.GATEWAY_NAME, "id").stderr
    finally:
        users.kube.delete("Pod", metadata["name"], NAMESPACE)


def test_new_logins_go_on_when_a_replica_is_killed_and_the_key_outlives_it(users):
    users.set_up("kim")
    box = users.reserve_box(*NO_DISK, user="kim")
    victim = serving(users)[0]

    def label(value):
        labels = {"metadata": {"labels": {"gpuslice/gateway": value}}}
        users.kube.patch("Node", victim["spec"]["nodeName"], labels)

    label(None)  # No other can take its place for now.
    try:
        machine = users.sandbox.processes.find(victim["spec"]["nodeName"])
        [process] = [each for each in machine.children(recursive=True) if each.name() == "gateway"]
        process.kill()
        users.kube.delete("Pod", victim["metadata"]["name"], GATEWAY_NAMESPACE, at_once=True)
        users.sandbox.wait_for_targets(1)

        assert [box.run("echo in") for _ in range(8)] == ["in"] * 8
    finally:
        label("true")
    users.sandbox.wait_for_targets(2)
    assert [box.run("echo in") for _ in range(8)] == ["in"] * 8


def test_a_rollout_drains_and_an_idle_login_outlives_the_balancers_timeout(users):
    box = users.reserve_box(*NO_DISK)
    old = {pod["metadata"]["name"] for pod in users.sandbox.gateway_pods()}
    load_balancer = network.Host.of(users.sandbox.processes, "balancer")

    def remaining():
        return old & {pod["metadata"]["name"] for pod in users.sandbox.gateway_pods()}

    with box.log_in() as earlier:
        assert_answers(earlier)
        spec = users.kube.get("Deployment", "gateway", GATEWAY_NAMESPACE)["spec"]
        spec["template"]["spec"]["containers"][0]["args"] += ["--keepalive-seconds=2"]
        users.kube.patch("Deployment", "gateway", {"spec": spec}, GATEWAY_NAMESPACE)
        # Every login on the way must succeed. The replica that has none stops by itself.
        users.wait("a replica to stop", lambda: box.run("echo in") and len(remaining()) == 1)
        assert len(serving(users)) == 2
        assert_answers(earlier)

        balancer.set_idle_timeout(load_balancer, 6)
        try:
            with box.log_in() as idle:
                assert_answers(earlier)
                assert_answers(idle)
                time.sleep(10)
                assert_answers(idle)
                # The old replica probes once a minute, so the balancer has forgotten its login.
                earlier.sendline("")
                earlier.expect("reset by peer|Broken pipe|closed")
        finally:
            balancer.set_idle_timeout(load_balancer, balancer.IDLE_SECONDS)
    users.kube.delete("Pod", remaining().pop(), GATEWAY_NAMESPACE, at_once=True)


def test_a_draining_replica_stops_when_its_last_login_ends(users):
    box = users.reserve_box(*NO_DISK)
    old = {pod["metadata"]["name"] for pod in serving(users)}

    def remaining():
        return old & {pod["metadata"]["name"] for pod in users.sandbox.gateway_pods()}

    with box.log_in() as terminal:
        assert_answers(terminal)
        users.kube.delete("Pod", namespace=GATEWAY_NAMESPACE)
        users.wait("a replica to stop", lambda: len(remaining()) == 1)
        assert_answers(terminal)
    users.wait("the other to stop", lambda: not remaining())
    users.sandbox.wait_for_targets(2)


@pytest.mark.usefixtures("host_network")
def test_boxes_that_share_a_nodes_network_are_reached_in_the_same_way(users):
    boxes = [users.reserve_box(*NO_DISK) for _ in range(2)]

    assert [box.row["pod_ip"] for box in boxes] == [node.WHOLE.address] * 2
    for box in boxes:
        assert box.run("echo $GPU_DEV_RESERVATION_ID") == box.id


def test_an_operators_doctor_checks_the_gateway(users):
    command = [users.sandbox.directory / "bin/gpuslice", "doctor", "--json"]

    findings = json.loads(subprocess.run(command, capture_output=True).stdout)

    levels = {finding["check"]: finding["level"] for finding in findings}
    assert (levels["gateway"], levels["gateway replicas"]) == ("ok", "ok"), findings
