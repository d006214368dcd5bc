"""What `make deploy` leaves in an account, seen by a user and by an operator."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import boto3
import pytest
import yaml
from botocore.exceptions import ClientError

from deploy.account import OPERATOR_ROLE, REMOTE_CHARTS
from sandbox import ROOT, aws, fleet, tools

GROUP = f"{fleet.GROUP_PREFIX}-h100-cr1"
REFUSAL = re.compile(r".*(AccessDenied|not authorized|forbidden).*", re.IGNORECASE)
MIG_CONFIG = ("ConfigMap", "gpuslice-mig-config")


def test_the_stock_client_reserves_a_slice_through_the_deployed_triggers(account, service):
    said = service.cli("reserve", "--no-interactive", "-t", "h100-mig-1g", "-g", "1", "-h", "1")

    [row] = service.scan("reservations")
    assert (row["status"], row["user_id"]) == ("active", "alice"), said
    pod = service.pod(row["reservation_id"])
    assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/mig-1g.10gb"] == "1"
    assert pod["metadata"]["labels"]["team"] == "research", "the overlay travels in the zip"
    service.wait(
        "one slice fewer", lambda: service.availability()["h100-mig-1g"]["available_gpus"] == 15
    )
    assert "active" in service.cli("list").lower()

    service.cli("cancel", row["reservation_id"][:8])
    service.wait_status(row["reservation_id"], "cancelled")
    service.wait("the pod to go", lambda: not service.pod(row["reservation_id"]))


def test_every_function_works_within_its_own_role(account, service):
    schedule = (ROOT / "events/schedule.json").read_text()
    for function in ("availability-updater", "reservation-expiry", "mig-reconciler"):
        reply = service.aws.client("lambda").invoke(
            FunctionName=f"gpuslice-{function}", Payload=schedule
        )
        assert "FunctionError" not in reply, reply["Payload"].read()
        assert f"gpuslice:{function}" in account.eks.admitted

    logs = account.function_logs()
    assert "AvailabilityRefreshed" in logs
    assert not REFUSAL.search(logs)


def test_the_custom_catalog_is_served(service):
    assert "h100-mig-4g" in service.cli("avail").lower()


def test_a_user_can_write_only_to_the_request_queue(service):
    keys = service.client_environment("alice")
    alice = boto3.Session(
        keys["AWS_ACCESS_KEY_ID"], keys["AWS_SECRET_ACCESS_KEY"], region_name=aws.REGION
    )
    tables, queues = (
        alice.client(name, endpoint_url=service.aws.ministack) for name in ("dynamodb", "sqs")
    )

    for refused in (
        lambda: tables.put_item(
            TableName=aws.name("reservations"), Item={"reservation_id": {"S": "mine"}}
        ),
        lambda: tables.scan(TableName=aws.name("ledger")),
        lambda: queues.send_message(
            QueueUrl=service.aws.queue_url("internal-queue"), MessageBody="{}"
        ),
        lambda: queues.receive_message(QueueUrl=service.aws.queue_url("reservation-queue")),
    ):
        with pytest.raises(ClientError, match="AccessDenied"):
            refused()


def test_a_user_sets_up_with_a_users_rights(account, service):
    env = service.client_environment("alice")
    functions_know = service.aws.client("lambda").get_function_configuration(
        FunctionName="gpuslice-reservation-processor"
    )["Environment"]["Variables"]

    subprocess.run([account.sandbox.binary("gpuslice"), "setup"], env=env, check=True)

    pinned = Path(env["HOME"], ".gpu-dev/gpuslice-gateway-key").read_text()
    assert pinned.split()[1:] == functions_know["GPUSLICE_GATEWAY_HOST_KEY"].split()


def test_the_load_balancer_leads_to_the_gateways_nodes_and_its_image_is_pushed(service):
    balancers = service.aws.client("elbv2")
    [balancer] = balancers.describe_load_balancers()["LoadBalancers"]
    [group] = balancers.describe_target_groups()["TargetGroups"]
    targets = balancers.describe_target_health(TargetGroupArn=group["TargetGroupArn"])
    rules = service.aws.client("ec2").describe_security_group_rules()["SecurityGroupRules"]
    pods = service.kube.list("Pod", "gpuslice-gateway")

    assert balancer["Type"] == "network"
    instances = {found["Target"]["Id"] for found in targets["TargetHealthDescriptions"]}
    assert len(instances) == 2
    assert {pod["spec"]["nodeName"] for pod in pods} == instances
    from_networks = [rule for rule in rules if not rule["IsEgress"] and "CidrIpv4" in rule]
    assert [([rule["GroupId"]], rule["CidrIpv4"]) for rule in from_networks] == [
        (balancer["SecurityGroups"], "203.0.113.0/24")
    ]
    digest = pods[0]["spec"]["containers"][0]["image"].partition("@")[2]
    pushed = service.aws.client("ecr").list_images(repositoryName="gpuslice-gateway")["imageIds"]
    assert [image["imageDigest"] for image in pushed] == [digest]


def test_an_operator_sees_the_fleet_with_the_printed_environment(account, service):
    keys = service.aws.client("sts").assume_role(
        RoleArn=f"arn:aws:iam::{aws.ACCOUNT}:role/{OPERATOR_ROLE}", RoleSessionName="olga"
    )["Credentials"]
    env = service.aws.environment() | {
        "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
        "AWS_SESSION_TOKEN": keys["SessionToken"],
        "PATH": str(tools.path("ssh") / "bin"),
    }
    gpuslice = shlex.quote(str(account.sandbox.binary("gpuslice")))
    script = f"{account.make('deploy-env')}{gpuslice} doctor; {gpuslice} fleet"

    done = subprocess.run(["/bin/sh", "-c", script], env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "sliced" in done.stdout
    assert "has its key, and can read the cluster" in done.stdout
    assert "2 of 2 ready" in done.stdout
    assert not REFUSAL.search(done.stdout + done.stderr)
    assert "gpuslice:operator" in account.eks.admitted


@pytest.mark.parametrize(("group", "matches"), [("h100-cr1", True), ("h100-mig-1g", False)])
def test_the_rule_matches_the_deployed_group_and_no_virtual_sku(service, group, matches):
    events = service.aws.client("events")
    event = json.loads((ROOT / "events/asg-launch.json").read_text())
    event["detail"]["AutoScalingGroupName"] = f"{fleet.GROUP_PREFIX}-{group}"
    pattern = events.describe_rule(Name="gpuslice-instances-changed")["EventPattern"]

    found = events.test_event_pattern(EventPattern=pattern, Event=json.dumps(event))

    assert found["Result"] == matches


def test_an_imported_table_keeps_its_rows_and_gains_protection(service):
    disk = service.aws.table("disks").get_item(Key={"user_id": "bob", "disk_name": "thesis"})
    table = service.aws.client("dynamodb").describe_table(TableName=aws.name("disks"))["Table"]

    assert disk["Item"]["size_gb"] == 1024
    assert table["DeletionProtectionEnabled"]


def test_the_image_is_pushed_under_the_name_that_the_functions_use(account, service, tmp_path):
    docker = tmp_path / "docker"  # A stand-in, which only writes down what it was asked.
    docker.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    docker.chmod(0o755)
    function = service.aws.client("lambda").get_function_configuration(
        FunctionName="gpuslice-reservation-processor"
    )
    image = function["Environment"]["Variables"]["GPUSLICE_IMAGE"]

    account.make("image", PATH=f"{tmp_path}:{os.environ['PATH']}")

    assert (tmp_path / "calls").read_text().splitlines() == [
        f"login --username=AWS --password-stdin {image.partition('/')[0]}",
        f"buildx build --platform=linux/amd64 --tag={image} --push {ROOT / 'image'}",
    ]


def test_the_next_plan_is_empty_after_the_functions_have_scaled_and_sliced(account, service):
    service.aws.client("autoscaling").set_desired_capacity(
        AutoScalingGroupName=GROUP, DesiredCapacity=1
    )
    config = yaml.safe_load(service.kube.get(*MIG_CONFIG, "gpu-operator")["data"]["config.yaml"])
    assert {"all-disabled", "all-balanced"} <= config["mig-configs"].keys()
    config["mig-configs"]["added"] = config["mig-configs"]["all-disabled"]
    service.kube.patch(*MIG_CONFIG, {"data": {"config.yaml": json.dumps(config)}}, "gpu-operator")

    plan = account.make("deploy-plan")

    assert "No changes." in plan, plan.partition("will perform")[2]


def test_a_deploy_that_would_end_a_box_is_refused_and_names_it(account, service):
    scaling = service.aws.client("autoscaling")
    scaling.set_desired_capacity(AutoScalingGroupName=GROUP, DesiredCapacity=1)
    [group] = scaling.describe_auto_scaling_groups(AutoScalingGroupNames=[GROUP])[
        "AutoScalingGroups"
    ]
    [launch] = service.aws.client("ec2").describe_instances(
        InstanceIds=[group["Instances"][0]["InstanceId"]]
    )["Reservations"]
    account.sandbox.add([fleet.node(launch["Instances"][0]["PrivateDnsName"], "h100")])
    said = service.cli("reserve", "--no-interactive", "-t", "h100", "-g", "8", "-h", "1")
    [row] = [row for row in service.scan("reservations") if row["status"] == "active"]
    deployed = account.variables_file.read_text()
    account.variables_file.write_text(deployed.replace("h100-cr1", "h100-cr2"))

    try:
        with pytest.raises(
            AssertionError, match=f"{row['reservation_id'][:8]} of alice, in {GROUP}"
        ):
            account.make("deploy", "YES=1")
    finally:
        account.variables_file.write_text(deployed)

    assert service.row(row["reservation_id"])["status"] == "active", said
    assert scaling.describe_auto_scaling_groups(AutoScalingGroupNames=[GROUP])["AutoScalingGroups"]


def test_a_new_cluster_can_be_planned_before_it_exists(account, tmp_path):
    for role in ("ml-engineer", "platform-admin"):
        account.create_role(role, {"AWS": f"arn:aws:iam::{aws.ACCOUNT}:root"})
    example = (ROOT / "infra/examples/new-cluster.tfvars").read_text()
    closed = example.replace("{ zones", '{ api_cidrs = ["203.0.113.0/24"], zones')
    more = f"shared_storage = true\nalready_installed = {json.dumps(REMOTE_CHARTS)}\n"
    (tmp_path / "new.tfvars").write_text(closed + more)

    plan = account.make("deploy-plan", f"VARS={tmp_path / 'new.tfvars'}")

    for made in (
        "module.new_cluster[0].aws_eks_cluster.this",
        "module.gateway.aws_lb.this",
        'module.node_groups.aws_autoscaling_group.this["h100"]',
        'module.shared_storage[0].aws_efs_mount_target.this["us-east-2c"]',
        'module.control_plane.aws_iam_role_policy_attachment.vpc["mig-reconciler"]',
    ):
        assert f"{made} will be created" in plan
