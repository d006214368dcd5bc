"""Runs a function's binary as Lambda does: one event at a time, through the Runtime API."""

import contextlib
import json
import queue
import subprocess
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

from . import SandboxError, aws

CONCURRENCY = 8


class InvocationError(SandboxError):
    """The function returned an error, timed out or died."""


@dataclass(frozen=True)
class Function:
    name: str
    binary: Path
    env: Mapping[str, str]
    log: Path

    @property
    def timeout_seconds(self) -> int:
        return int(aws.TRIGGERS["functions"][self.name]["timeout_seconds"])


class Worker:
    """One execution environment. After an InvocationError it must be closed."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.events: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.outcomes: queue.SimpleQueue[tuple[bool, bytes]] = queue.SimpleQueue()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *args: _RuntimeApi(self, *args))
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        lambda_env = {
            "AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{self.server.server_port}",
            "AWS_LAMBDA_FUNCTION_NAME": aws.name(function.name),
            "AWS_LAMBDA_FUNCTION_VERSION": "$LATEST",
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": str(
                aws.TRIGGERS["functions"][function.name]["memory_mb"]
            ),
        }
        with open(function.log, "ab") as log:
            self.process = subprocess.Popen(
                [function.binary],
                env={**function.env, **lambda_env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        threading.Thread(target=self._outlive_process, daemon=True).start()

    def _outlive_process(self) -> None:
        self.outcomes.put((False, f"it exited with status {self.process.wait()}".encode()))
        self.events.put(None)
        self.server.shutdown()
        self.server.server_close()

    def invoke(self, event: object) -> Any:
        self.events.put(json.dumps(event).encode())
        try:
            succeeded, body = self.outcomes.get(timeout=self.function.timeout_seconds)
        except queue.Empty:
            succeeded, body = False, b"it timed out"
        if not succeeded:
            function = self.function
            raise InvocationError(f"{function.name} failed: {body.decode()} (see {function.log})")
        return json.loads(body)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Pool:
    """Warm workers of one function, started as they are needed. Safe to share between threads."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._idle: list[Worker] = []
        self._slots = threading.Semaphore(CONCURRENCY)

    def invoke(self, event: object) -> Any:
        with self._slots:
            worker = self._take()
            try:
                reply = worker.invoke(event)
            except BaseException:
                worker.close()
                raise
            self._idle.append(worker)
            return reply

    def _take(self) -> Worker:
        with contextlib.suppress(IndexError):
            while (worker := self._idle.pop()).process.returncode is not None:
                pass
            return worker
        return Worker(self.function)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._idle:
            self._idle.pop().close()


class _RuntimeApi(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, worker: Worker, *args: Any) -> None:
        self.worker = worker
        with contextlib.suppress(ConnectionError):  # the worker was killed
            super().__init__(*args)

    def do_GET(self) -> None:
        if (event := self.worker.events.get()) is None:
            self.close_connection = True
            return
        function = self.worker.function
        arn = f"arn:aws:lambda:{aws.REGION}:{aws.ACCOUNT}:function:{aws.name(function.name)}"
        headers = {
            "Lambda-Runtime-Aws-Request-Id": uuid.uuid4(),
            "Lambda-Runtime-Deadline-Ms": int((time.time() + function.timeout_seconds) * 1000),
            "Lambda-Runtime-Invoked-Function-Arn": arn,
        }
        self._reply(200, event, headers)

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.worker.outcomes.put((self.path.endswith("/response"), body))
        self._reply(202, b"{}", {})

    def _reply(self, status: int, body: bytes, headers: Mapping[str, object]) -> None:
        self.send_response_only(status)
        framing = {"Content-Type": "application/json", "Content-Length": len(body)}
        for header, value in {**headers, **framing}.items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(body)
