"""One sandbox and one real node for the whole run. Each test's boxes end with it."""

import json

import pytest

pytest.register_assert_rewrite("box.users", "e2e.service")

from box import debian, images, node  # noqa: E402
from box.users import Users  # noqa: E402
from e2e.conftest import sandbox  # noqa: E402, F401
from sandbox import tools  # noqa: E402

# Far longer than a box may take to stop, so that a test can tell if it had to be killed.
GRACE_SECONDS = 600


@pytest.fixture(scope="session")
def started(sandbox):  # noqa: F811
    # Jupyter, and the Python that it runs on, come from the machine through the operator's overlay.
    mounts = {"jupyter": str(debian.jupyter()), "python": str(tools.path("python"))}
    container = {
        "name": "gpu-dev",
        "env": [{"name": "FROM_OVERLAY", "value": "yes"}],
        "volumeMounts": [
            {"name": name, "mountPath": path, "readOnly": True} for name, path in mounts.items()
        ],
    }
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in mounts.items()]
    overlay = sandbox.directory / "overlay.yaml"
    spec = {"containers": [container], "volumes": volumes, "hostAliases": node.PEER_ALIASES}
    overlay.write_text(json.dumps({"spec": spec}))
    settings = {
        "IMAGE": images.DEFAULT,
        "HOST_NETWORK": "always",
        "RANKED_PODS": "true",
        "FQDN_DOMAIN": "boxes.example.invalid",
        "POD_OVERLAY": str(overlay),
        "GRACE_SECONDS": str(GRACE_SECONDS),
        "SHARED_STORAGE_CLASS": "gpuslice-shared",
        "NODE_LOSS_SECONDS": "300",
    }
    sandbox.aws.provision()
    with node.running(sandbox):
        sandbox.start_functions({f"GPUSLICE_{name}": value for name, value in settings.items()})
        yield sandbox


@pytest.fixture
def users(started):
    users = Users(started)
    yield users
    # pytest shows this only for a test that has failed.
    print(f"Full logs: {started.processes.logs}")
    for pod in users.pods():
        path = users.kube.path("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"])
        print(pod["status"], users.kube.http.get(f"{path}/log?tailLines=20").text, sep="\n")
    for row in users.scan("reservations"):
        if row["status"] in ("queued", "preparing", "active"):
            users.cancel(row["reservation_id"])
    users.wait_until_nothing_is_left()
