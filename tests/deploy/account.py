"""An emulated AWS account that enforces IAM, and an operator who deploys to it with make."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandbox import ROOT, SCHEMA, Json, aws
from sandbox.instance import Sandbox
from sandbox.kube import read_manifests
from sandbox.processes import Processes

from .eks import CLUSTER, Eks

OPERATOR_ROLE = "gpu-operator"
# Even a plan fetches these from the internet, so every test leaves them out.
REMOTE_CHARTS = ["gpu-operator", "efa-device-plugin"]


class StrictProcesses(Processes):
    """The sandbox's processes, with IAM enforced and Kubernetes open to EKS's tokens."""

    def __init__(self, directory: Path, webhook: Path) -> None:
        super().__init__(directory)
        self.webhook = webhook

    def start(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None
    ) -> None:
        if name == "ministack":
            env = {**(env or {}), "AUTH": "true"}
            python = Path(command[0]).with_name("python")
            command = [python, "-I", Path(__file__).with_name("strict_ministack.py")]
        if name == "moto":
            env = {**(env or {}), "MOTO_ACCOUNT_ID": aws.ACCOUNT}
        if name == "kube-apiserver":
            command = [*command, f"--authentication-token-webhook-config-file={self.webhook}"]
        super().start(name, command, env)


class Account:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.variables_file = directory / "team.tfvars"
        self.sandbox = Sandbox(directory / "sandbox")
        self.eks = Eks(self.sandbox)
        webhook = self.eks.write_webhook_config(directory / "webhook.json")
        self.sandbox.processes = StrictProcesses(self.sandbox.directory, webhook)

    def open(self) -> str:
        """Makes what a team has before gpuslice: a cluster and a role. Returns its subnet."""
        self.sandbox.start_backends()
        client = self.sandbox.aws.client
        # OpenTofu must make all of this. The namespaces stay, as they would after gpu-dev.
        for item in read_manifests(SCHEMA / "rbac.yaml"):
            if item["kind"] not in ("Namespace", "ServiceAccount"):
                metadata = item["metadata"]
                self.sandbox.kube.delete(
                    item["kind"], metadata["name"], metadata.get("namespace", "")
                )
        for kind in ("StorageClass", "VolumeSnapshotClass"):
            self.sandbox.kube.delete(kind)
        vpc = client("ec2").create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        subnet = client("ec2").create_subnet(
            VpcId=vpc, CidrBlock="10.0.0.0/20", AvailabilityZone=aws.ZONES[0]
        )["Subnet"]["SubnetId"]
        group = client("ec2").create_security_group(VpcId=vpc, GroupName="eks", Description="eks")
        self.eks.network = {"vpcId": vpc, "clusterSecurityGroupId": group["GroupId"]}
        client("eks").create_cluster(
            name=CLUSTER,
            version="1.34",
            roleArn=self.create_role("eks", {"Service": "eks.amazonaws.com"}),
            resourcesVpcConfig={"subnetIds": [subnet]},
            accessConfig={"authenticationMode": "API"},
        )
        self.create_role(OPERATOR_ROLE, {"AWS": f"arn:aws:iam::{aws.ACCOUNT}:root"})
        return str(subnet)

    def close(self) -> None:
        self.sandbox.down()
        self.eks.shutdown()

    def write_variables(self, variables: Json) -> None:
        lines = [f"{name} = {json.dumps(value)}\n" for name, value in variables.items()]
        self.variables_file.write_text("".join(lines))

    def environment(self) -> dict[str, str]:
        """The caller's, with every way to a real account replaced."""
        theirs = ("AWS_", "TF_", "KUBE", "HELM_", "GPUSLICE_")
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith(theirs)},
            **self.sandbox.aws.environment(),
            "AWS_ENDPOINT_URL_EKS": self.eks.url,
            "AWS_ENDPOINT_URL_ELASTIC_LOAD_BALANCING_V2": self.sandbox.aws.moto,  # It has the VPC.
            "AWS_ENDPOINT_URL_CLOUDWATCH": self.sandbox.aws.moto,  # It can answer in CBOR.
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            # S3 Control puts the account's ID before the host's name, which then has no address.
            "HTTP_PROXY": self.eks.url,
            "HTTPS_PROXY": self.eks.url,  # It refuses, so nothing leaves this machine.
            "NO_PROXY": "127.0.0.1",  # The proxy knows only one of the emulators.
            "no_proxy": "127.0.0.1",
            "TF_CLI_ARGS": "-no-color",
        }

    def make(self, *words: str, **env: str) -> str:
        command = ["make", "--no-print-directory", f"VARS={self.variables_file}", *words]
        done = subprocess.run(
            command, cwd=ROOT, env=self.environment() | env, capture_output=True, text=True
        )
        (self.directory / f"{words[0]}.log").write_text(done.stdout + done.stderr)
        assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-6000:]}"
        return done.stdout

    def function_logs(self) -> str:
        logs = self.sandbox.aws.client("logs")
        return "\n".join(
            event["message"]
            for group in logs.describe_log_groups()["logGroups"]
            for event in logs.filter_log_events(logGroupName=group["logGroupName"])["events"]
        )

    def create_role(self, name: str, principal: Json) -> str:
        statement = {"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": principal}
        trust = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        iam = self.sandbox.aws.client("iam")
        return str(iam.create_role(RoleName=name, AssumeRolePolicyDocument=trust)["Role"]["Arn"])
