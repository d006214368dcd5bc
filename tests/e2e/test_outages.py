"""Workers die and Kubernetes goes away, and still nothing is lost, leaked or given twice."""

import contextlib
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from e2e import messages
from sandbox import fleet
from sandbox.workers import InvocationError


def kill_workers(service):
    """Returns how many there were."""
    workers = service.sandbox.processes.find("triggers").children()
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    return len(workers)


def test_while_kubernetes_is_down_nothing_starts_and_nothing_ends(service):
    service.start(fleet.node("a", "h100"))
    running = service.reserve("h100", 4)
    service.settle()
    before = service.row(running)

    service.sandbox.processes.stop("kube-apiserver")
    request = messages.reserve("h100", 4, user="bob")
    service.send(request)
    service.wait("the request's row", lambda: service.row(request["reservation_id"]))
    with contextlib.suppress(InvocationError):
        service.sweep()
    assert service.row(running) == before
    assert service.row(request["reservation_id"])["status"] in ("pending", "queued")

    service.sandbox.start_api_server_again()
    service.wait_status(request["reservation_id"], "active")
    assert service.row(running) == before


def test_a_function_that_dies_while_provisioning_is_made_good(service):
    service.start(fleet.node("a", "h100", annotations={"sandbox.gpuslice/start-delay": "3600"}))
    reservation = service.reserve(until="preparing")

    service.sandbox.processes.stop("triggers")
    service.aws.client("sqs").purge_queue(QueueUrl=service.aws.queue_url("internal-queue"))
    service.steer("a", "start-delay", None)

    service.wait_status(reservation, "active", sweeping=True)
    assert len(service.pods_ever_created()) == 1


def test_a_burst_of_200_survives_killed_workers_and_a_restart_of_kubernetes(service):
    capacity = {"h100": 32, "t4": 8}
    nodes = [fleet.node(f"h100-{number}", "h100") for number in range(4)]
    nodes += [fleet.node(f"t4-{number}", "t4") for number in range(2)]
    # The scheduler needs a while to find a restarted API server, and has refused nothing.
    service.start(*nodes, settings={"GPUSLICE_UNSCHEDULABLE_SECONDS": "300"})
    rng = random.Random(0)
    requests = [
        messages.reserve(rng.choice(list(capacity)), user=f"user{number % 20}")
        for number in range(200)
    ]

    def rows():
        return service.scan("reservations")

    def assert_nothing_is_given_twice():
        placed = [row for row in rows() if row["status"] in ("preparing", "active")]
        for node, claims in Counter((row["node_name"], row["gpu_type"]) for row in placed).items():
            assert claims <= fleet.SKUS[node[1]]["gpus_per_node"]

    def kill_busy_workers(rows_written):
        service.wait("more rows", lambda: len(rows()) >= rows_written)
        service.wait("a worker to kill", lambda: kill_workers(service))
        assert_nothing_is_given_twice()

    with ThreadPoolExecutor(1) as sender:
        sender.submit(service.send, *requests[:120])
        kill_busy_workers(5)
        service.wait("a first pod", service.pods, sweeping=True)
        service.sandbox.processes.stop("kube-apiserver")
        sender.submit(service.send, *requests[120:160])
        kill_busy_workers(60)
        service.sandbox.start_api_server_again()
        sender.submit(service.send, *requests[160:])
        kill_busy_workers(130)

    def has_settled():
        assert_nothing_is_given_twice()
        return service.statuses() == {"active": 40, "queued": 160}

    service.wait("40 active and 160 queued", has_settled, sweeping=True, seconds=240)
    assert {row["reservation_id"] for row in rows()} == {r["reservation_id"] for r in requests}
    active = {row["pod_name"]: row for row in rows() if row["status"] == "active"}
    assert Counter(row["gpu_type"] for row in active.values()) == capacity
    bound = {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in service.pods()}
    assert bound == {name: row["node_name"] for name, row in active.items()}

    waiters_first = sorted(rows(), key=lambda row: row["status"] == "active")
    service.send(*(messages.cancel(row["reservation_id"], row["user_id"]) for row in waiters_first))
    service.wait_statuses(cancelled=200, sweeping=True)
    service.wait_until_nothing_is_left(sweeping=True)
    for sku, total in capacity.items():
        service.wait_free(sku, total)
