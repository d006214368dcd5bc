"""Where boxes go and what they get, as the real scheduler accepts them."""

import random

from e2e import messages
from sandbox import fleet
from sandbox.workers import Pool

EFA = "vpc.amazonaws.com/efa"


def start_with_daemons(service, *nodes):
    service.start(*nodes, *(pod for node in nodes for pod in fleet.daemons(node)))


def limits(service, reservation):
    return service.pod(reservation)["spec"]["containers"][0]["resources"]["limits"]


def test_32_requests_delivered_twice_to_8_workers_start_exactly_8_pods(service):
    start_with_daemons(service, fleet.node("a", "h100"))
    deliveries = 2 * [messages.reserve(user=f"user{number}") for number in range(32)]
    random.Random(0).shuffle(deliveries)

    service.deliver_at_once(deliveries)

    service.wait_statuses(active=8, queued=24)
    service.sweep()
    service.settle()
    assert service.statuses() == {"active": 8, "queued": 24}
    assert len(service.pods_ever_created()) == 8
    rows = service.scan("reservations")
    positions = sorted(row["queue_position"] for row in rows if row["status"] == "queued")
    assert positions == list(range(1, 25))


def test_all_32_slices_of_a_node_are_active_at_once(service):
    start_with_daemons(service, fleet.node("a", "h100", slices=fleet.ALL_BALANCED))

    for profile, count in fleet.ALL_BALANCED.items():
        service.send(*(messages.reserve(f"h100-mig-{profile[:2]}") for _ in range(count)))

    service.wait_statuses(active=32)
    pods = service.pods()
    assert len(pods) == len(service.pods_ever_created()) == 32
    for pod in pods:
        # Only the scheduler's binding sets this condition.
        conditions = {found["type"]: found["status"] for found in pod["status"]["conditions"]}
        assert conditions["PodScheduled"] == "True"
        assert EFA not in pod["spec"]["containers"][0]["resources"]["limits"]
    for size in ("1g", "2g", "3g"):
        service.wait_free(f"h100-mig-{size}", 0)


def test_small_requests_fill_a_busy_node_and_leave_the_other_whole(service):
    start_with_daemons(service, fleet.node("a", "h100"), fleet.node("b", "h100"))
    service.sandbox.add([fleet.pod("job", "b", {"nvidia.com/gpu": 1})])

    small = [service.reserve("h100", count) for count in (3, 1, 3)]
    whole = service.reserve("h100", 8)

    assert {service.pod(reservation)["spec"]["nodeName"] for reservation in small} == {"b"}
    assert limits(service, whole)[EFA] == "32"
    assert "hugepages-2Mi" in limits(service, whole)
    assert EFA not in limits(service, small[0])


def test_a_box_is_unprivileged_and_knows_its_owner(service):
    service.start(fleet.node("a", "t4"))

    reservation = service.reserve("t4", user="bob")

    spec = service.pod(reservation)["spec"]
    [box] = spec["containers"]
    variables = {variable["name"]: variable.get("value") for variable in box["env"]}
    assert variables["GPU_DEV_USER_ID"] == "bob"
    assert variables["GPU_DEV_RESERVATION_ID"] == reservation
    assert spec["automountServiceAccountToken"] is False
    assert not spec.get("hostNetwork")
    assert not box.get("securityContext", {}).get("privileged")
    assert service.github_key("bob") in service.box_files(reservation)["authorized_keys"]


def test_a_request_whose_pod_the_scheduler_refuses_goes_to_another_node(service):
    nodes = [fleet.node(name, "h100") for name in "ab"]
    # The planner prefers the busier node, and cannot see that a pod there repels ours.
    repellent = fleet.pod("job", "a", {"nvidia.com/gpu": 4})
    term = {
        "labelSelector": {"matchLabels": {"app": "gpu-dev-pod"}},
        "namespaces": ["gpu-dev"],
        "topologyKey": "kubernetes.io/hostname",
    }
    repellent["spec"]["affinity"] = {
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    }
    service.start(*nodes, repellent, settings={"GPUSLICE_UNSCHEDULABLE_SECONDS": "4"})

    reservation = service.reserve("h100", 4)

    assert service.pod(reservation)["spec"]["nodeName"] == "b"
    assert len(service.pods_ever_created()) >= 2


def test_a_warm_processor_sees_what_changed_just_before_a_request(service):
    service.start(fleet.node("a", "h100"), fleet.node("b", "h100"))
    with Pool(service.sandbox.function("reservation-processor")) as warm:
        warm.invoke(messages.sqs_event(first := messages.reserve("h100", 1)))
        used = service.wait_status(first["reservation_id"], "active")["node_name"]
        [other] = {"a", "b"} - {used}

        service.kube.patch("Node", used, {"spec": {"unschedulable": True}})
        service.kube.create(fleet.pod("training", other, {"nvidia.com/gpu": 8}))
        warm.invoke(messages.sqs_event(second := messages.reserve("h100", 1)))

    assert service.row(second["reservation_id"])["status"] == "queued"
    assert len(service.pods()) == 1
