"""What a test does to a sandbox, and what it can see there."""

import base64
import json
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx

from e2e import messages
from sandbox import Json, SandboxError, aws, stock_client
from sandbox.instance import NAMESPACE, Sandbox, Settings
from sandbox.processes import wait_for
from sandbox.workers import CONCURRENCY, Pool

PROCESSOR = "reservation-processor"
TERMINAL = ("cancelled", "expired", "failed")
BOX_KINDS = ("Pod", "Service", "Secret", "ConfigMap", "NetworkPolicy", "ResourceClaim")
PATIENCE_SECONDS = 90


def pod_name(reservation_id: str) -> str:
    return f"gpu-dev-{reservation_id[:8]}"


def epoch(row_time: str) -> float:
    return datetime.fromisoformat(row_time).replace(tzinfo=UTC).timestamp()


class Service:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.kube, self.aws = sandbox, sandbox.kube, sandbox.aws
        self._log_starts = {log: log.stat().st_size for log in sandbox.processes.logs.iterdir()}
        self._installed = self._namespace_contents()

    def start(
        self, *objects: Json, settings: Settings | None = None, schedules: bool = False
    ) -> None:
        """Adds nodes and pods, and connects the triggers.

        Schedules are off by default, so whatever a test sees happen did not wait for a timer.
        """
        self.sandbox.start_functions(settings, schedules=schedules)
        self.sandbox.add(objects)

    # Acting

    def send(self, *bodies: Json | str) -> None:
        """Sends through the request queue, where the sender is the sandbox's delegate."""
        for body in bodies:
            self.aws.client("sqs").send_message(
                QueueUrl=self.aws.queue_url("reservation-queue"),
                MessageBody=body if isinstance(body, str) else json.dumps(body),
            )

    def deliver(self, *bodies: Json | str, sender: str | None = None) -> None:
        """Hands a batch straight to the processor, and returns once it is all acknowledged."""
        self.deliver_event(messages.sqs_event(*bodies, sender=sender))

    def deliver_at_once(self, bodies: Sequence[Json]) -> None:
        """Hands each message to one of several concurrent workers, until it is acknowledged."""
        with (
            Pool(self.sandbox.function(PROCESSOR)) as pool,
            ThreadPoolExecutor(CONCURRENCY) as threads,
        ):

            def deliver(event: Json) -> None:
                self.wait("an acknowledgement", lambda: not pool.invoke(event)["batchItemFailures"])

            list(threads.map(deliver, map(messages.sqs_event, bodies)))

    def deliver_event(self, event: Json) -> None:
        reply = self.sandbox.invoke(PROCESSOR, event)
        assert not reply["batchItemFailures"], reply

    def reserve(self, *args: Any, until: str = "active", **fields: Any) -> str:
        """Sends `messages.reserve(...)`, waits for a status, and returns the reservation's ID."""
        message = messages.reserve(*args, **fields)
        self.send(message)
        return str(self.wait_status(message["reservation_id"], until)["reservation_id"])

    def cancel(self, reservation_id: str) -> None:
        self.send(messages.cancel(reservation_id, self.row(reservation_id)["user_id"]))
        self.wait_status(reservation_id, "cancelled")

    def sweep(self) -> None:
        """Runs reservation-expiry once, as its schedule would."""
        self.sandbox.invoke("reservation-expiry")

    def refresh(self) -> dict[str, Json]:
        """Runs availability-updater once, and returns the table."""
        self.sandbox.invoke("availability-updater")
        return self.availability()

    def settle(self) -> None:
        """Waits until both queues of the processor are empty: every due pass has run."""

        def is_empty(queue: str) -> bool:
            counts = self.aws.client("sqs").get_queue_attributes(
                QueueUrl=self.aws.queue_url(queue),
                AttributeNames=[
                    "ApproximateNumberOfMessages",
                    "ApproximateNumberOfMessagesNotVisible",
                ],
            )
            return set(counts["Attributes"].values()) == {"0"}

        self.wait(
            "empty queues", lambda: all(map(is_empty, ("reservation-queue", "internal-queue")))
        )

    def steer(self, node: str, key: str, value: object) -> None:
        """Sets, or with None removes, one of the stand-in kubelet's annotations."""
        annotations = {f"sandbox.gpuslice/{key}": None if value is None else str(value)}
        self.kube.patch("Node", node, {"metadata": {"annotations": annotations}})

    def patch_pod_status(self, reservation_id: str, status: Json) -> None:
        self.kube.patch("Pod", pod_name(reservation_id), {"status": status}, NAMESPACE, status=True)

    def client_environment(self, user: str = "alice") -> dict[str, str]:
        return stock_client.environment(self.sandbox.directory, self.aws, user) | {"COLUMNS": "200"}

    def client_program(self, version: str = stock_client.LATEST, name: str = "gpu-dev") -> Path:
        return stock_client.program(version, name)

    def cli(self, *args: str, user: str = "alice", version: str = stock_client.LATEST) -> str:
        """Runs the stock CLI and returns its output. Most failures exit 0, so check the text."""
        return self._run_client([self.client_program(version), *args], user)

    def sdk(self, code: str, user: str = "alice") -> str:
        """Runs Python with the stock SDK's `client` defined, and returns its output."""
        code = f"from gpu_dev import GpuDev\nclient = GpuDev()\n{code}"
        return self._run_client([self.client_program(name="python"), "-c", code], user)

    def _run_client(self, command: Sequence[str | Path], user: str) -> str:
        done = subprocess.run(
            command,
            env=self.client_environment(user),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    # Looking

    def scan(self, table: str) -> list[Json]:
        pages = self.aws.table(table).meta.client.get_paginator("scan")
        return list(pages.paginate(TableName=aws.name(table)).build_full_result()["Items"])

    def row(self, reservation_id: str) -> Json:
        """A reservation's row, or an empty dictionary."""
        found = self.aws.table("reservations").get_item(Key={"reservation_id": reservation_id})
        return dict(found.get("Item", {}))

    def statuses(self) -> Counter[str]:
        return Counter(row["status"] for row in self.scan("reservations"))

    def availability(self) -> dict[str, Json]:
        return {row["gpu_type"]: row for row in self.scan("gpu-availability")}

    def pods(self) -> list[Json]:
        return self.kube.list("Pod", NAMESPACE)

    def pod(self, reservation_id: str) -> Json | None:
        return self.kube.get("Pod", pod_name(reservation_id), NAMESPACE)

    def box_files(self, reservation_id: str) -> dict[str, str]:
        """The files that a box's pod is given through Secrets."""
        pod = self.pod(reservation_id) or {}
        names = [v["secret"]["secretName"] for v in pod["spec"]["volumes"] if "secret" in v]
        secrets = [self.kube.get("Secret", name, NAMESPACE) or {} for name in names]
        return {
            file: base64.b64decode(content).decode()
            for secret in secrets
            for file, content in secret["data"].items()
        }

    def github_key(self, name: str) -> str:
        url = f"{self.sandbox.environment()['GPUSLICE_GITHUB_URL']}/{name}.keys"
        return httpx.get(url, trust_env=False).raise_for_status().text.strip()

    def box_objects(self) -> list[str]:
        """What has been made in the boxes' namespace during this test, as Kind/name."""
        return sorted(self._namespace_contents() - self._installed)

    def _namespace_contents(self) -> set[str]:
        return {
            f"{kind}/{item['metadata']['name']}"
            for kind in BOX_KINDS
            for item in self.kube.list(kind, NAMESPACE)
        }

    def log(self, name: str) -> str:
        """What a function or another process has logged during this test."""
        log = self.sandbox.processes.logs / f"{name}.log"
        text = log.read_bytes()[self._log_starts.get(log, 0) :] if log.exists() else b""
        return text.decode(errors="replace")

    def metric(self, name: str) -> float:
        """Runs a sweep, and returns what it last measured under this name."""
        self.sweep()
        lines = self.log("reservation-expiry").splitlines()
        measured = [json.loads(line) for line in lines if '"_aws"' in line]
        return float([record[name] for record in measured if name in record][-1])

    def kubernetes_requests(self) -> list[Json]:
        """The functions' requests during this test, from the API server's audit log."""
        return [json.loads(line) for line in self.log("audit").split("\n")[:-1]]

    def pods_ever_created(self) -> list[str]:
        return [
            request["objectRef"]["name"]
            for request in self.kubernetes_requests()
            if (request["verb"], request["responseStatus"]["code"]) == ("create", 201)
            and request["objectRef"]["resource"] == "pods"
        ]

    def listen(self, detail_type: str) -> Callable[[], list[Json]]:
        """Subscribes to our events. The result returns all that have arrived so far."""
        queue, seen = "test-" + detail_type.lower().replace(" ", "-"), list[Json]()
        self.aws.route_events(queue, {"source": ["gpuslice"], "detail-type": [detail_type]}, queue)

        def events() -> list[Json]:
            while (
                found := self.aws.client("sqs")
                .receive_message(
                    QueueUrl=self.aws.queue_url(queue),
                    MaxNumberOfMessages=10,
                    VisibilityTimeout=3600,
                )
                .get("Messages")
            ):
                seen.extend(json.loads(message["Body"]) for message in found)
            return seen

        return events

    # Waiting

    def wait[T](
        self,
        what: str,
        probe: Callable[[], T | None],
        *,
        sweeping: bool = False,
        seconds: float = PATIENCE_SECONDS,
    ) -> T:
        """Polls until `probe` is true. With `sweeping`, the minute's sweep comes every second."""

        def sweep_and_probe() -> T | None:
            if not (found := probe()):
                time.sleep(0.6)
                self.sweep()
            return found

        return wait_for(what, sweep_and_probe if sweeping else probe, seconds)

    def wait_row(
        self, reservation_id: str, holds: Callable[[Json], object], *, sweeping: bool = False
    ) -> Json:
        def probe() -> Json | None:
            row = self.row(reservation_id)
            return row if row and holds(row) else None

        try:
            return self.wait("a row to change", probe, sweeping=sweeping)
        except SandboxError as error:
            raise AssertionError(f"{error}: {self.row(reservation_id)}") from None

    def wait_status(self, reservation_id: str, status: str, *, sweeping: bool = False) -> Json:
        """Fails at once if the reservation ends in some other way."""
        row = self.wait_row(
            reservation_id, lambda row: row["status"] in (status, *TERMINAL), sweeping=sweeping
        )
        assert row["status"] == status, row
        return row

    def wait_detail(self, reservation_id: str, status: str, text: str) -> Json:
        """Waits until the row has this status, with the text in its status line."""
        return self.wait_row(
            reservation_id,
            lambda row: row["status"] == status and text in row["current_detailed_status"],
        )

    def wait_statuses(self, *, sweeping: bool = False, **counts: int) -> None:
        """Waits until the table holds just so many rows of each status."""
        try:
            self.wait(f"{counts}", lambda: self.statuses() == Counter(counts), sweeping=sweeping)
        except SandboxError as error:
            raise AssertionError(f"{error}: {self.statuses()}") from None

    def wait_free(self, sku: str, count: int) -> None:
        """Waits for a trigger, not the test, to have availability refreshed."""
        self.wait(
            f"{count} free of {sku}",
            lambda: self.availability().get(sku, {}).get("available_gpus") == count,
        )

    def wait_until_nothing_is_left(self, *, sweeping: bool = False) -> None:
        try:
            self.wait("an empty namespace", lambda: not self.box_objects(), sweeping=sweeping)
        except SandboxError as error:
            raise AssertionError(f"{error}: {self.box_objects()}") from None
