"""One deployment for the whole run, made as an operator makes it."""

import base64

import pytest

from deploy.account import OPERATOR_ROLE, REMOTE_CHARTS, Account
from deploy.eks import CLUSTER
from e2e.service import Service
from sandbox import ROOT, aws, fleet, gateway, stock_client
from sandbox.processes import unwind_when_told_to_stop

NEW_SKU = "  - {name: h100-mig-4g, backing: h100, profile: 4g.40gb}\n"
OVERLAY = "metadata: {labels: {team: research}}\n"


@pytest.fixture(scope="session")
def account(tmp_path_factory):
    unwind_when_told_to_stop()
    account = Account(tmp_path_factory.mktemp("deploy"))
    try:
        subnet = account.open()
        sandbox = account.sandbox
        leave_what_gpu_dev_would(sandbox.aws)
        stock_client.environment(sandbox.directory, sandbox.aws, "alice")  # makes the IAM user
        sandbox.add([fleet.node("sliced", "h100", slices=fleet.ALL_BALANCED)])

        catalog = (ROOT / "shared/core/catalog.yaml").read_text() + NEW_SKU
        # As Notepad saves it.
        (account.directory / "skus.yaml").write_text(catalog, "utf-8-sig", newline="\r\n")
        (account.directory / "overlay.yaml").write_text(OVERLAY)
        group = {"max_size": 2, "mig_profile": "all-balanced", "efa_cards": 0, "ami_id": "ami-0"}
        account.write_variables(
            {
                "cluster_name": CLUSTER,
                "public_subnet_ids": [subnet],
                "ssh_cidrs": ["203.0.113.0/24"],
                # Nothing listens at the emulated load balancer. The sandbox's own replica does.
                "gateway": {"hostname": "127.0.0.1", "port": sandbox.state["ports"]["gateway"]},
                "iam_users": ["alice"],
                "operator_roles": [OPERATOR_ROLE],
                "node_groups": {"h100-cr1": group},
                "catalog_file": "skus.yaml",
                "pod_overlay_file": "overlay.yaml",
                "import_existing": ["disks", "reservation-queue"],
                "function_prefix": "gpuslice",
                "paused": False,
                "already_installed": REMOTE_CHARTS,
                "settings": {
                    "GPUSLICE_GITHUB_URL": sandbox.environment()["GPUSLICE_GITHUB_URL"],
                    # The emulator gives every message this sender.
                    "GPUSLICE_DELEGATES": aws.ACCOUNT,
                },
            }
        )
        account.make("deploy", "YES=1")
        give_the_gateway_its_deployed_key(sandbox)
        yield account
    finally:
        account.close()


@pytest.fixture
def service(account):
    yield Service(account.sandbox)
    print(account.function_logs()[-6000:])  # pytest shows this only for a test that has failed


def give_the_gateway_its_deployed_key(sandbox):
    secret = sandbox.kube.get("Secret", "host-key", "gpuslice-gateway")
    (sandbox.directory / gateway.KEY_FILE).write_bytes(base64.b64decode(secret["data"]["host_key"]))
    sandbox.processes.stop("gateway")
    sandbox.processes.start_again("gateway")


def leave_what_gpu_dev_would(cloud):
    cloud.client("sqs").create_queue(
        QueueName=aws.name("reservation-queue"), Attributes={"VisibilityTimeout": "1000"}
    )
    keys = {"user_id": "HASH", "disk_name": "RANGE"}
    cloud.client("dynamodb").create_table(
        TableName=aws.name("disks"),
        BillingMode="PAY_PER_REQUEST",
        KeySchema=[{"AttributeName": name, "KeyType": kind} for name, kind in keys.items()],
        AttributeDefinitions=[{"AttributeName": name, "AttributeType": "S"} for name in keys],
    )
    cloud.table("disks").put_item(Item={"user_id": "bob", "disk_name": "thesis", "size_gb": 1024})
