"""Stands between the functions and the AWS emulators, and notes each request and its time."""

import contextlib
import json
import math
import re
import select
import socket
import socketserver
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BufferedIOBase

LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
TARGET = re.compile(rb"x-amz-target: *\w+\.(\w+)", re.IGNORECASE)
READS = ("GetItem", "Query", "Scan")
WRITES = ("PutItem", "UpdateItem", "DeleteItem", "TransactWriteItems")


@dataclass(frozen=True)
class Exchange:
    ended: float
    action: str
    request: bytes
    succeeded: bool
    reply: bytes

    def activated(self) -> list[str]:
        """The reservations to whose rows this wrote the status `active`."""
        if not (self.succeeded and self.action in WRITES and b'"active"' in self.request):
            return []
        request = json.loads(self.request)
        steps = [write for step in request.get("TransactItems", []) for write in step.values()]
        return [
            write["Key"]["reservation_id"]["S"]
            for write in steps or [request]
            if "reservation_id" in write.get("Key", {})
            and {"S": "active"} in write.get("ExpressionAttributeValues", {}).values()
        ]


def read_units(exchanges: Iterable[Exchange]) -> int:
    """Every read is consistent. Its reply's JSON is a little larger than the items in it."""
    return sum(math.ceil(len(one.reply) / 4096) for one in exchanges if one.action in READS)


def write_units(exchanges: Iterable[Exchange]) -> float:
    """As the emulator reports them, indexes included. It reports none for a failed condition."""

    def units(write: Exchange) -> float:
        if not write.succeeded:
            return 2 * len(json.loads(write.request).get("TransactItems", [])) or 1
        used = json.loads(write.reply)["ConsumedCapacity"]
        return float(sum(of["CapacityUnits"] for of in (used if type(used) is list else [used])))

    return sum(units(one) for one in exchanges if one.action in WRITES)


def _read_message(stream: BufferedIOBase) -> tuple[bytes, bytes]:
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (line := stream.readline()):
            raise ConnectionResetError
        head += line
    length = LENGTH.search(head)
    return head, stream.read(int(length[1])) if length else b""


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port: int, exchanges: list[Exchange]) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.exchanges = port, exchanges
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.asks_for_units = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @contextlib.contextmanager
    def counting_units(self) -> Iterator[None]:
        """Not the default, since it makes the emulator do more."""
        self.asks_for_units = True
        yield
        self.asks_for_units = False


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    server: Relay

    def handle(self) -> None:
        with (
            contextlib.suppress(ConnectionError),
            socket.create_connection(("127.0.0.1", self.server.port)) as emulator,
            emulator.makefile("rb") as replies,
        ):
            emulator.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # If the emulator closes an idle connection, the function must see that at once too.
            while emulator not in select.select([self.connection, emulator], [], [])[0]:
                head, body = _read_message(self.rfile)
                target = TARGET.search(head)
                action = target[1].decode() if target else ""
                if self.server.asks_for_units and action in WRITES:
                    body = b'{"ReturnConsumedCapacity":"TOTAL",' + body[1:]
                    head = LENGTH.sub(b"content-length: %d" % len(body), head)
                emulator.sendall(head + body)
                status, reply = _read_message(replies)
                succeeded = status[9:10] == b"2"
                self.server.exchanges.append(Exchange(time.time(), action, body, succeeded, reply))
                self.wfile.write(status + reply)
                if b"connection: close" in status.lower():
                    return
