"""The sandbox under measurement, and the two backends that take turns in it."""

import contextlib
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from e2e import messages
from e2e.service import Service
from sandbox import Json, SandboxError, aws
from sandbox.instance import FUNCTIONS, NAMESPACE, WAIT_SECONDS, Sandbox
from sandbox.processes import wait_for
from sandbox.triggers import scheduled_event
from sandbox.workers import CONCURRENCY, Function

from .baseline import Baseline
from .cluster import Cluster
from .host import Invocation, MeteredPool, Wiring
from .relay import Exchange, Relay

PROCESSOR, UPDATER = "reservation-processor", "availability-updater"
EXPIRY, RECONCILER = "reservation-expiry", "mig-reconciler"
# Beyond this, one run of the baseline takes minutes.
MAX_BASELINE_NODES = 300
PATIENCE_SECONDS = 600
START_DELAY_SECONDS = 20


@dataclass(frozen=True)
class Sample:
    seconds: float
    kubernetes_requests: int
    exchanges: Sequence[Exchange]
    invocations: Sequence[Invocation]
    log_bytes: int

    @property
    def billed_seconds(self) -> float:
        return sum(invocation.seconds for invocation in self.invocations)


class Rig:
    def __init__(self, sandbox: Sandbox, *, alone: bool) -> None:
        self.sandbox, self.service, self.cluster = sandbox, Service(sandbox), Cluster(sandbox)
        self.baseline = None if alone else Baseline(sandbox)
        self.exchanges: list[Exchange] = []
        self.relay, scaling = (Relay(sandbox.aws.ports[name], self.exchanges) for name in aws.PORTS)
        self.endpoints = {
            "AWS_ENDPOINT_URL": self.relay.url,
            "AWS_ENDPOINT_URL_AUTO_SCALING": scaling.url,
            "AWS_ENDPOINT_URL_EC2": scaling.url,
        }

    def function(self, name: str) -> Function:
        """With the waits that it has when deployed, not the sandbox's short ones."""
        function = self.sandbox.function(name, self.endpoints)
        shortened = {f"GPUSLICE_{wait}_SECONDS" for wait in WAIT_SECONDS}
        env = {key: value for key, value in function.env.items() if key not in shortened}
        return dataclasses.replace(function, env=env)

    @contextlib.contextmanager
    def ours(self, *, refreshes: bool = False) -> Iterator["Side"]:
        """Cold functions. `refreshes` lets their events run the availability-updater."""
        batch_size = aws.TRIGGERS["queues"]["reservation-queue"]["batch_size"]
        with (
            Side(self, self.function, batch_size, runs=15) as side,
            Wiring(self.sandbox.aws, side.pools).connected(refreshes=refreshes),
        ):
            yield side
            side.cancel_all()

    @contextlib.contextmanager
    def theirs(self) -> Iterator["Side"]:
        baseline = self.baseline
        assert baseline
        runs = 7 if self.cluster.size < 100 else 3
        with _BaselineSide(
            self, lambda name: baseline.function(name, self.endpoints), 1, runs
        ) as side:
            yield side
        side.cancel_all()

    @contextlib.contextmanager
    def slow_nodes(self, kind: str) -> Iterator[None]:
        names = [f"{kind}-{number}" for number in range(self.cluster.kinds[kind])]
        for name in names:
            self.service.steer(name, "start-delay", START_DELAY_SECONDS)
        yield
        for name in names:
            self.service.steer(name, "start-delay", None)

    def both[T](self, measure: Callable[["Side"], T]) -> tuple[T, T | None]:
        with self.ours() as side:
            ours = measure(side)
        return ours, self.of_baseline(measure)

    def of_baseline[T](self, measure: Callable[["Side"], T]) -> T | None:
        if not self.baseline or self.cluster.size > MAX_BASELINE_NODES:
            return None
        with self.theirs() as side:
            return measure(side)


class Side(contextlib.ExitStack):
    """One backend's functions, and the reservations made through them."""

    def __init__(
        self, rig: Rig, function: Callable[[str], Function], batch_size: int, runs: int
    ) -> None:
        super().__init__()
        self.rig, self.function, self.batch_size, self.runs = rig, function, batch_size, runs
        self.bill: list[Invocation] = []
        self.pools = {
            name: self.enter_context(MeteredPool(function(name), self.bill)) for name in FUNCTIONS
        }
        self.owners: dict[str, str] = {}
        self._active_at: dict[str, float] = {}
        self._users = itertools.count()
        rig.exchanges.clear()
        self._exchanges_seen = 0

    def sample(self, act: Callable[[], float | None]) -> Sample:
        """Times `act` until the moment that it returns, or else until it returns."""
        rig = self.rig
        audit = rig.sandbox.processes.logs / "audit.log"
        audited, logged = audit.stat().st_size, self._log_bytes()
        exchanges, invocations, began = len(rig.exchanges), len(self.bill), time.time()
        ended = act() or time.time()
        time.sleep(0.1)  # a request is audited just after it is answered
        with open(audit, "rb") as requests:
            requests.seek(audited)
            count = sum(b'"ResponseComplete"' in line for line in requests)
        logged = self._log_bytes() - logged
        return Sample(
            ended - began, count, rig.exchanges[exchanges:], self.bill[invocations:], logged
        )

    def warm(self, act: Callable[[], float | None]) -> Sample:
        """The median run, after one that is not counted."""
        act()
        return median(self.sample(act) for _ in range(self.runs))

    def tick(self, function: str) -> None:
        self.pools[function].invoke(scheduled_event())

    def deliver(self, *bodies: Json) -> None:
        """As the request queue would: in batches, to several workers at once."""

        def invoke(batch: Sequence[Json]) -> None:
            reply = self.pools[PROCESSOR].invoke(messages.sqs_event(*batch))
            if reply.get("batchItemFailures"):
                raise SandboxError(f"messages failed (see {self.function(PROCESSOR).log})")

        self.owners |= {
            body["reservation_id"]: body["user_id"] for body in bodies if "gpu_count" in body
        }
        with ThreadPoolExecutor(CONCURRENCY) as executor:
            list(executor.map(invoke, itertools.batched(bodies, self.batch_size)))

    def new_user(self) -> str:
        return f"user{next(self._users)}"

    def request(self, sku: str, count: int = 1, **fields: object) -> Json:
        return messages.reserve(sku, count, 8, self.new_user(), **fields)

    def reserve(self, *requests: Json) -> float:
        """Returns when the last of them turned active."""
        self.deliver(*requests)
        return self.wait_active(requests)

    def activated(self, requests: Iterable[Json]) -> list[float]:
        for exchange in self.rig.exchanges[self._exchanges_seen :]:
            self._exchanges_seen += 1
            for reservation_id in exchange.activated():
                self._active_at.setdefault(reservation_id, exchange.ended)
        found = (self._active_at.get(request["reservation_id"]) for request in requests)
        return [moment for moment in found if moment]

    def wait_active(self, requests: Sequence[Json], count: int | None = None) -> float:
        def probe() -> float | None:
            moments = self.activated(requests)
            return max(moments) if len(moments) >= (count or len(requests)) else None

        log = self.function(PROCESSOR).log
        return wait_for(f"reservations to start (see {log})", probe, PATIENCE_SECONDS)

    def wait_quiet(self) -> None:
        """Until no follow-up has come for longer than those that poll are apart."""
        count = -1
        while count < (count := len(self.bill)):
            time.sleep(2.5)

    def cancel(self, request: Json) -> None:
        reservation_id = request["reservation_id"]
        self.deliver(messages.cancel(reservation_id, self.owners.pop(reservation_id)))

    def cancel_all(self) -> None:
        if self.owners:
            # The newest first, so that no waiter starts.
            self.deliver(*(messages.cancel(*owner) for owner in reversed(self.owners.items())))
            self.owners.clear()
            self.wait_quiet()
            wait_for("the boxes to go", lambda: not self.rig.service.pods(), PATIENCE_SECONDS)

    def _log_bytes(self) -> int:
        logs = (pool.function.log for pool in self.pools.values())
        return sum(log.stat().st_size for log in logs if log.exists())


class _BaselineSide(Side):
    def sample(self, act: Callable[[], float | None]) -> Sample:
        """Each of its reservations leaves a thread that polls, which would slow the later ones."""
        self.cancel_all()
        return super().sample(act)

    def cancel_all(self) -> None:
        """From outside, since its own cancel would take longer than the measure."""
        sandbox = self.rig.sandbox
        while self.owners:
            row = {"reservation_id": self.owners.popitem()[0], "status": "cancelled"}
            sandbox.aws.table("reservations").put_item(Item=row)
        for kind in ("Pod", "Service"):
            sandbox.kube.delete(kind, namespace=NAMESPACE, at_once=True)


def median(samples: Iterable[Sample]) -> Sample:
    by_time = {sample.seconds: sample for sample in samples}
    return by_time[statistics.median_low(by_time)]
