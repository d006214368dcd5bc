"""One sandbox with real nodes for the whole run. Each test's boxes end with it."""

import os

import pytest

pytest.register_assert_rewrite("box.users", "e2e.service")

from box.instance import BoxSandbox  # noqa: E402
from box.users import Users  # noqa: E402
from sandbox.processes import unwind_when_told_to_stop  # noqa: E402

# Far longer than a box may take to stop, so that a test can tell if it had to be killed.
SETTINGS = {"GPUSLICE_GRACE_SECONDS": "600"}


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    unwind_when_told_to_stop()
    sandbox = BoxSandbox(tmp_path_factory.mktemp("sandbox"))
    sandbox.start(os.environ.get("SANDBOX_PROFILE", "dev"))
    try:
        sandbox.serve(SETTINGS)
        yield sandbox
    finally:
        sandbox.down()


@pytest.fixture
def users(sandbox):
    users = Users(sandbox)
    yield users
    # pytest shows this only for a test that has failed.
    print(f"Full logs: {sandbox.processes.logs}")
    for pod in users.pods() + sandbox.gateway_pods():
        path = users.kube.path("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"])
        print(pod["status"], users.kube.http.get(f"{path}/log?tailLines=20").text, sep="\n")
    for row in users.scan("reservations"):
        if row["status"] in ("queued", "preparing", "active"):
            users.cancel(row["reservation_id"])
    users.wait_until_nothing_is_left()


@pytest.fixture
def host_network(sandbox):
    sandbox.serve(SETTINGS | {"GPUSLICE_HOST_NETWORK": "always"})
    yield
    sandbox.serve(SETTINGS)
