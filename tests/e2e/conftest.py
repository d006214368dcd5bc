"""One sandbox for the whole run, emptied before each test."""

import os
import signal

import pytest

pytest.register_assert_rewrite("e2e.service")

from e2e.service import Service  # noqa: E402
from sandbox.instance import FUNCTIONS, Sandbox  # noqa: E402


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    # Unwind as on Ctrl-C, so that a run that is told to stop takes its sandbox with it.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    sandbox.start_backends(os.environ.get("SANDBOX_PROFILE", "dev"))
    yield sandbox
    sandbox.down()


@pytest.fixture
def service(sandbox):
    """No nodes, empty tables and no triggers, until the test calls `service.start(...)`."""
    sandbox.reset()
    service = Service(sandbox)
    yield service
    # pytest shows this only for a test that has failed.
    print(f"Full logs: {sandbox.processes.logs}")
    for name in (*FUNCTIONS, "triggers", "node-side"):
        for line in service.log(name).splitlines()[-15:]:
            print(f"{name}: {line[:500]}")
