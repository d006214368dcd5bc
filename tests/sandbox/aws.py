"""Emulated AWS, and the resources that infra/schema describes."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import boto3
import botocore.session
import httpx
from botocore.config import Config

from . import SCHEMA, Json, tools
from .processes import Processes

PORTS = ("ministack", "moto")
REGION = "us-east-2"
ZONES = [f"{REGION}{letter}" for letter in "abc"]
# Also the SenderId of every message that ministack delivers.
ACCOUNT = "000000000000"
PREFIX = "pytorch-gpu-dev"
TABLES: Json = json.loads((SCHEMA / "tables.json").read_text())
TRIGGERS: Json = json.loads((SCHEMA / "triggers.json").read_text())
FAKE_CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "sandbox",
    "AWS_SECRET_ACCESS_KEY": "sandbox",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def name(key: str) -> str:
    return f"{PREFIX}-{key}"


def queue_arn(key: str) -> str:
    return f"arn:aws:sqs:{REGION}:{ACCOUNT}:{name(key)}"


def event_queue(function: str) -> str:
    """The queue where a function's EventBridge events wait, as they do inside Lambda."""
    return f"sandbox-events-{function}"


class Aws:
    """ministack serves everything but Auto Scaling and EC2, where only moto pages and filters."""

    def __init__(self, ports: Mapping[str, int]) -> None:
        self.ports = ports
        self.ministack, self.moto = (f"http://127.0.0.1:{ports[name]}" for name in PORTS)
        self.queue_base_url = f"{self.ministack}/{ACCOUNT}"
        self._clients: dict[str, Any] = {}

    def environment(self) -> dict[str, str]:
        return {
            **FAKE_CREDENTIALS,
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ENDPOINT_URL": self.ministack,
            "AWS_ENDPOINT_URL_AUTO_SCALING": self.moto,
            "AWS_ENDPOINT_URL_EC2": self.moto,
        }

    def start(self, processes: Processes) -> None:
        ministack = {
            **self.environment(),
            "PATH": "/usr/bin:/bin",
            "BIND_HOST": "127.0.0.1",
            "MINISTACK_HOST": "127.0.0.1",
            "MINISTACK_REGION": REGION,
            "GATEWAY_PORT": str(self.ports["ministack"]),
            "SFTP_ENABLED": "0",
            "IOT_MTLS_ENABLED": "0",
            "LOG_LEVEL": "WARNING",
            "S3_DATA_DIR": str(processes.directory / "tmp/s3"),
            # Otherwise it would tidy up the containers of the user's Docker daemon.
            "DOCKER_HOST": f"unix://{processes.directory}/tmp/no-docker",
        }
        processes.start("ministack", [tools.path("ministack") / "bin/ministack"], ministack)
        processes.start(
            "moto",
            [tools.path("moto") / "bin/moto_server", "-H127.0.0.1", f"-p{self.ports['moto']}"],
            {**FAKE_CREDENTIALS, "MOTO_EC2_LOAD_DEFAULT_AMIS": "false"},
        )

    @cached_property
    def _session(self) -> Any:
        # Deaf to the user's own profile and files.
        ignored = {
            "profile": (None, None, None, None),
            "config_file": (None, None, os.devnull, None),
            "credentials_file": (None, None, os.devnull, None),
        }
        core = botocore.session.Session(ignored)
        return boto3.Session("sandbox", "sandbox", region_name=REGION, botocore_session=core)

    def _connection(self, service: str) -> Json:
        url = self.moto if service in ("autoscaling", "ec2", "elbv2") else self.ministack
        return {"endpoint_url": url, "config": Config(proxies={}, max_pool_connections=64)}

    def client(self, service: str) -> Any:
        if service not in self._clients:
            self._clients[service] = self._session.client(service, **self._connection(service))
        return self._clients[service]

    @cached_property
    def _dynamodb(self) -> Any:
        return self._session.resource("dynamodb", **self._connection("dynamodb"))

    def table(self, key: str) -> Any:
        return self._dynamodb.Table(name(key))

    def queue_url(self, key: str) -> str:
        return f"{self.queue_base_url}/{name(key)}"

    def provision(self) -> None:
        for key, table in TABLES.items():
            self._create_table(key, table)
        for key, queue in TRIGGERS["queues"].items():
            redrive = {
                "deadLetterTargetArn": queue_arn(queue["dead_letters"]),
                "maxReceiveCount": queue["max_receives"],
            }
            self.client("sqs").create_queue(QueueName=name(queue["dead_letters"]))
            self.client("sqs").create_queue(
                QueueName=name(key),
                Attributes={
                    "VisibilityTimeout": str(queue["visibility_seconds"]),
                    "RedrivePolicy": json.dumps(redrive),
                },
            )
        for key, rule in TRIGGERS["rules"].items():
            self.route_events(key, rule["pattern"], event_queue(rule["function"]))
        self.client("s3").create_bucket(
            Bucket=name("disk-contents"), CreateBucketConfiguration={"LocationConstraint": REGION}
        )

    def route_events(self, rule: str, pattern: Json, queue: str) -> None:
        self.client("sqs").create_queue(QueueName=name(queue))
        self.client("events").put_rule(Name=name(rule), EventPattern=json.dumps(pattern))
        target = {"Id": "queue", "Arn": queue_arn(queue)}
        self.client("events").put_targets(Rule=name(rule), Targets=[target])

    def create_group(
        self, group: str, gpu_type: str, size: int, max_size: int = 16, **tags: str
    ) -> list[str]:
        """Creates an Auto Scaling group, and returns the IDs of its instances."""
        scaling = self.client("autoscaling")
        scaling.create_launch_configuration(
            LaunchConfigurationName=group, ImageId="ami-00000000", InstanceType="t3.micro"
        )
        scaling.create_auto_scaling_group(
            AutoScalingGroupName=group,
            LaunchConfigurationName=group,
            AvailabilityZones=ZONES,
            MinSize=0,
            MaxSize=max(size, max_size),
            DesiredCapacity=size,
            Tags=[{"Key": k, "Value": v} for k, v in {"GpuType": gpu_type, **tags}.items()],
        )
        found = scaling.describe_auto_scaling_groups(AutoScalingGroupNames=[group])
        return [instance["InstanceId"] for instance in found["AutoScalingGroups"][0]["Instances"]]

    def erase(self) -> None:
        for url in (f"{self.ministack}/_ministack/reset", f"{self.moto}/moto-api/reset"):
            httpx.post(url, timeout=120, trust_env=False).raise_for_status()

    def _create_table(self, key: str, table: Json) -> None:
        def key_schema(keyed: Json) -> list[Json]:
            kinds = {"hash_key": "HASH", "range_key": "RANGE"}
            return [{"AttributeName": keyed[k], "KeyType": kinds[k]} for k in kinds if k in keyed]

        indexes = [
            {
                "IndexName": index,
                "KeySchema": key_schema(keyed),
                "Projection": {"ProjectionType": "ALL"},
            }
            for index, keyed in table.get("indexes", {}).items()
        ]
        keys = {
            part["AttributeName"]
            for keyed in (table, *table.get("indexes", {}).values())
            for part in key_schema(keyed)
        }
        self.client("dynamodb").create_table(
            TableName=name(key),
            BillingMode="PAY_PER_REQUEST",
            KeySchema=key_schema(table),
            AttributeDefinitions=[{"AttributeName": k, "AttributeType": "S"} for k in sorted(keys)],
            **({"GlobalSecondaryIndexes": indexes} if indexes else {}),
        )
