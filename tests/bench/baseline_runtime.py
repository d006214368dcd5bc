"""Serves one of the baseline's functions through the Runtime API. Runs in the baseline's Python.

Its code is used as published. From outside, it is given the sandbox's cluster and key server.
"""

import functools
import http.client
import importlib
import json
import logging
import os
import sys
import urllib.request
from typing import Any

RUNTIME = "/2018-06-01/runtime/invocation"


def stay_on_loopback(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host != "127.0.0.1":
            raise PermissionError(f"the baseline may reach only the sandbox, not {host}")


def fetch_keys(user: str, validate: bool = True) -> str:
    with urllib.request.urlopen(f"{os.environ['GPUSLICE_GITHUB_URL']}/{user}.keys") as reply:
        return str(reply.read().decode().strip())


def load_handler() -> Any:
    source = os.environ["BASELINE_SOURCE"]
    sys.path[:1] = [f"{source}/{os.environ['BASELINE_FUNCTION']}", source]
    kubernetes: Any = importlib.import_module("kubernetes")
    # This etcd is too old for the API server to answer consistent lists from its cache, as EKS
    # does. Without this, each of the baseline's lists for one node would read every pod.
    core = kubernetes.client.CoreV1Api
    for name in ("list_pod_for_all_namespaces", "list_namespaced_pod"):
        setattr(core, name, functools.partialmethod(getattr(core, name), resource_version="0"))
    shared: Any = importlib.import_module("shared")
    shared.setup_kubernetes_client = kubernetes.config.new_client_from_config
    index: Any = importlib.import_module("index")
    index.get_github_public_key = fetch_keys
    return index.handler


def main() -> None:
    sys.addaudithook(stay_on_loopback)
    logging.basicConfig(stream=sys.stdout)
    handler = load_handler()
    host = http.client.HTTPConnection(os.environ["AWS_LAMBDA_RUNTIME_API"])
    while True:
        host.request("GET", f"{RUNTIME}/next")
        invocation = host.getresponse()
        reply = json.dumps(handler(json.load(invocation), None), default=str)
        request_id = invocation.headers["Lambda-Runtime-Aws-Request-Id"]
        host.request("POST", f"{RUNTIME}/{request_id}/response", reply.encode())
        host.getresponse().read()


if __name__ == "__main__":
    main()
