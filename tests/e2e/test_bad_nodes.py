"""A node or a cluster that cannot start boxes fails no request, and the cause is shown."""

import contextlib

import pytest

from e2e import messages
from e2e.command import gpuslice
from sandbox import SandboxError, fleet
from sandbox.instance import NAMESPACE

IMPATIENT = {"GPUSLICE_IMAGE_PULL_SECONDS": "1"}


@contextlib.contextmanager
def quota(service):
    limits = {"hard": {"pods": "0"}}
    metadata = {"name": "none", "namespace": NAMESPACE}
    service.kube.create(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": limits}
    )
    status = {"status": limits | {"used": {"pods": "0"}}}  # as its controller would set it
    service.kube.patch("ResourceQuota", "none", status, NAMESPACE, status=True)
    yield "exceeded quota"
    service.kube.delete("ResourceQuota", "none", NAMESPACE)


@contextlib.contextmanager
def pod_security(service):
    def enforce(level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        service.kube.patch("Namespace", NAMESPACE, {"metadata": {"labels": labels}})

    enforce("restricted")
    try:
        yield "violates PodSecurity"
    finally:
        enforce(None)


@contextlib.contextmanager
def admission_policy(service):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule | {"resources": ["pods"]}]},
            "validations": [{"expression": "false", "message": "a change freeze"}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": "freeze", "validationActions": ["Deny"]},
    }

    def is_in_force():
        try:
            service.kube.create(fleet.pod("probe", "nowhere", {}))
        except SandboxError as refusal:
            return "a change freeze" in str(refusal)
        service.kube.delete("Pod", "probe", "default", at_once=True)
        return False

    for kind, spec in specs.items():
        head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind}
        service.kube.create(head | {"metadata": {"name": "freeze"}, "spec": spec})
    try:
        service.wait("the policy", is_in_force)
        yield "a change freeze"
    finally:
        for kind in specs:
            service.kube.delete(kind, "freeze")
        service.wait("the policy to go", lambda: not is_in_force())


@pytest.mark.parametrize("refusal", [quota, pod_security, admission_policy])
def test_waiters_keep_their_places_while_pods_are_refused(service, refusal):
    service.start(fleet.node("a", "t4"))
    holder = service.reserve("t4", 4)
    first = service.reserve("t4", 4, until="queued")
    service.deliver(*(messages.reserve("t4", 4) for _ in range(11)))

    with refusal(service) as cause:
        service.cancel(holder)
        service.wait_detail(first, "preparing", cause)
        assert service.metric("StalledWork") > 0

    service.wait_status(first, "active", sweeping=True)
    service.wait_statuses(cancelled=1, active=1, queued=11)
    assert service.metric("StalledWork") == 0


@pytest.mark.parametrize(
    ("defect", "cause"),
    [
        ("image-pull-failure", "The operator's image could not be pulled"),
        ("admission-failure", "a GPU is lost"),
        ("network-failure", "no address is left"),
    ],
)
def test_a_node_that_cannot_start_boxes_is_withheld_from_everyone(service, defect, cause):
    bad = fleet.node("a", "t4", annotations={"sandbox.gpuslice/pods": defect})
    service.start(bad, fleet.node("b", "t4"), settings=IMPATIENT)

    boxes = [service.reserve("t4"), service.reserve("t4", dockerimage="example.invalid/mine:1")]

    assert [service.row(box)["node_name"] for box in boxes] == ["b", "b"]
    assert len(service.pods_ever_created()) == 3
    assert service.refresh()["t4"]["available_gpus"] == 2
    assert cause in " ".join(gpuslice(service, "fleet").stdout.split())
    assert service.metric("BrokenNodes") == 1


def test_a_withheld_node_is_tried_again_and_its_waiter_is_told_why_it_waits(service):
    bad = fleet.node("a", "t4", annotations={"sandbox.gpuslice/pods": "admission-failure"})
    service.start(bad, settings={"GPUSLICE_UNSCHEDULABLE_SECONDS": "1"})
    request = messages.reserve("t4")
    service.send(request)

    service.wait_detail(request["reservation_id"], "queued", "a GPU is lost")
    service.steer("a", "pods", None)

    service.wait_status(request["reservation_id"], "active")


def test_a_node_with_a_hardware_fault_is_not_sold_and_is_reported(service):
    service.start(fleet.node("a", "t4"), settings={"GPUSLICE_JOIN_SECONDS": "0"})
    conditions = service.kube.get("Node", "a")["status"]["conditions"]
    fault = {"type": "AcceleratedHardwareReady", "status": "False", "reason": "NvidiaXID79Error"}

    service.kube.patch("Node", "a", {"status": {"conditions": [*conditions, fault]}}, status=True)

    assert service.refresh()["t4"]["available_gpus"] == 0
    assert service.metric("BrokenNodes") == 1
    assert "NvidiaXID79Error" in gpuslice(service, "doctor", code=1).stdout


def test_a_box_whose_node_changes_type_is_not_promised_to_end_in_a_minute(service):
    service.start(fleet.node("a", "h100"))
    service.reserve("h100", 8, hours=5)

    service.kube.patch("Node", "a", {"metadata": {"labels": {"GpuType": "h200"}}})
    waiter = service.reserve("h200", 8, until="queued")

    row = service.wait_detail(waiter, "queued", "Waiting: ")
    assert "estimated_wait_minutes" not in row
