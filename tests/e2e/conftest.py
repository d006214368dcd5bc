"""One sandbox for the whole run, emptied before each test."""

import os

import pytest

pytest.register_assert_rewrite("e2e.service")

from e2e.service import Service  # noqa: E402
from sandbox.instance import FUNCTIONS, Sandbox  # noqa: E402
from sandbox.processes import unwind_when_told_to_stop  # noqa: E402


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    unwind_when_told_to_stop()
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
