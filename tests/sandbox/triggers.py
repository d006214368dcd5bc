"""Invokes the functions from the queues, rules and schedules of infra/schema/triggers.json."""

import json
import logging
import signal
import threading
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial

from . import Json, aws
from .workers import CONCURRENCY, InvocationError, Pool

# Stands in for the queues' visibility timeout, which would keep a failed message for minutes.
RETRY_SECONDS = 10
UNIT_SECONDS = {"minute": 60, "hour": 3600, "day": 86400}


def sqs_record(queue: str, message: Json) -> Json:
    """A message from ReceiveMessage, as Lambda passes it on."""
    return {
        "messageId": message["MessageId"],
        "receiptHandle": message["ReceiptHandle"],
        "body": message["Body"],
        "attributes": message["Attributes"],
        "messageAttributes": {},
        "md5OfBody": message["MD5OfBody"],
        "eventSource": "aws:sqs",
        "eventSourceARN": aws.queue_arn(queue),
        "awsRegion": aws.REGION,
    }


def scheduled_event() -> Json:
    return {
        "version": "0",
        "id": str(uuid.uuid4()),
        "detail-type": "Scheduled Event",
        "source": "aws.events",
        "account": aws.ACCOUNT,
        "time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "region": aws.REGION,
        "resources": [],
        "detail": {},
    }


class Triggers:
    def __init__(self, cloud: aws.Aws, pools: Mapping[str, Pool]) -> None:
        self.sqs, self.queue_url, self.pools = cloud.client("sqs"), cloud.queue_url, pools
        self.stopping = threading.Event()

    def run(self, *, schedules: bool) -> None:
        """Runs until SIGTERM, and then finishes the invocations in flight."""
        logging.basicConfig(format="%(asctime)s %(message)s")
        signal.signal(signal.SIGTERM, lambda *_: self.stopping.set())
        loops = [
            partial(self._poll, key, queue["batch_size"], self._invoke_with_batch)
            for key, queue in aws.TRIGGERS["queues"].items()
        ]
        for function in {rule["function"] for rule in aws.TRIGGERS["rules"].values()}:
            deliver = partial(self._invoke_with_event, function)
            loops.append(partial(self._poll, aws.event_queue(function), 1, deliver))
        for function, settings in aws.TRIGGERS["functions"].items():
            if schedules and "schedule" in settings:
                loops.append(partial(self._tick, function, settings["schedule"]))
        threads = [threading.Thread(target=loop) for loop in loops]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _poll(self, queue: str, size: int, deliver: Callable[[str, list[Json]], set[str]]) -> None:
        url, slots = self.queue_url(queue), threading.Semaphore(CONCURRENCY)

        def settle(messages: list[Json]) -> None:
            try:
                failed = deliver(queue, messages)
                for message in messages:
                    handle = {"QueueUrl": url, "ReceiptHandle": message["ReceiptHandle"]}
                    if message["MessageId"] in failed:
                        self.sqs.change_message_visibility(
                            **handle, VisibilityTimeout=RETRY_SECONDS
                        )
                    else:
                        self.sqs.delete_message(**handle)
            except Exception:
                logging.exception("a batch from %s was not settled", queue)
            finally:
                slots.release()

        with ThreadPoolExecutor(CONCURRENCY) as executor:
            while slots.acquire() and not self.stopping.is_set():
                # Short, since a poll that outlived us would take a message to nobody.
                reply = self.sqs.receive_message(
                    QueueUrl=url,
                    MaxNumberOfMessages=size,
                    WaitTimeSeconds=1,
                    MessageSystemAttributeNames=["All"],
                )
                if reply.get("Messages"):
                    executor.submit(settle, reply["Messages"])
                else:
                    slots.release()

    def _invoke_with_batch(self, queue: str, messages: list[Json]) -> set[str]:
        """Returns the IDs of the messages that failed."""
        pool = self.pools[aws.TRIGGERS["queues"][queue]["function"]]
        try:
            reply = pool.invoke({"Records": [sqs_record(queue, message) for message in messages]})
        except InvocationError as error:
            logging.warning("%s", error)
            return {message["MessageId"] for message in messages}
        return {item["itemIdentifier"] for item in (reply or {}).get("batchItemFailures") or []}

    def _invoke_with_event(self, function: str, _queue: str, messages: list[Json]) -> set[str]:
        self._invoke_and_forget(function, json.loads(messages[0]["Body"]))
        return set()

    def _tick(self, function: str, schedule: str) -> None:
        count, unit = schedule.removeprefix("rate(").removesuffix(")").split()
        while not self.stopping.wait(int(count) * UNIT_SECONDS[unit.removesuffix("s")]):
            self._invoke_and_forget(function, scheduled_event())

    def _invoke_and_forget(self, function: str, event: Json) -> None:
        try:
            self.pools[function].invoke(event)
        except InvocationError as error:
            logging.warning("%s", error)
