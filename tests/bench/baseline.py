"""gpu-dev 0.5.3's backend. It has no licence, so it is run from the cache and never copied here."""

import compileall
import hashlib
import json
import shlex
import subprocess
import sys
import tarfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sandbox import SandboxError, aws, fleet, tools
from sandbox.instance import NAMESPACE, Sandbox
from sandbox.workers import Function

from .cluster import SKUS

VERSION = "0.5.3"
SHA256 = "381c04b3213edc99b1e51215efc21c9246a76bbeae5147f132fca31badf92237"
HERE = Path(__file__).parent
# The sandbox audits this identity's requests, and none of our functions uses it.
IDENTITY = "operator"


@dataclass(frozen=True)
class BaselineFunction(Function):
    @property
    def timeout_seconds(self) -> int:
        return 900


def _download(prefix: Path) -> None:
    pip: list[str | Path] = [tools.pip("pip", ["pip==25.3"]) / "bin/pip", "download", "--quiet"]
    options = ["--no-deps", "--no-binary=gpu-dev", f"--dest={prefix}", f"gpu-dev=={VERSION}"]
    subprocess.run([*pip, *options], check=True, stdout=sys.stderr)
    archive = prefix / f"gpu_dev-{VERSION}.tar.gz"
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        raise SandboxError(f"{archive} is not the file that gpu-dev {VERSION} was published as")
    with tarfile.open(archive) as files:
        files.extractall(prefix, filter="data")
    with warnings.catch_warnings(action="ignore"):
        compileall.compile_dir(prefix, quiet=2)


class Baseline:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        unpacked = tools.once("baseline-source", [SHA256], _download)
        self.source = unpacked / f"gpu_dev-{VERSION}/terraform-gpu-devservers/lambda"
        pins = (HERE / "baseline-requirements.txt").read_text().splitlines()[1:]
        python = tools.pip("baseline", pins) / "bin/python"
        self.bootstrap = sandbox.directory / "bin/baseline"
        command = shlex.join([str(python), str(HERE / "baseline_runtime.py")])
        self.bootstrap.write_text(f"#!/bin/sh\nexec {command}\n")
        self.bootstrap.chmod(0o755)
        rbac = "rbac.authorization.k8s.io"
        sandbox.kube.apply(
            {
                "apiVersion": f"{rbac}/v1",
                "kind": "ClusterRoleBinding",
                "metadata": {"name": "baseline"},
                "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "cluster-admin"},
                "subjects": [{"apiGroup": rbac, "kind": "Group", "name": f"gpuslice:{IDENTITY}"}],
            }
        )
        account = {"name": "gpu-dev-pod-sa", "namespace": NAMESPACE}
        sandbox.kube.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account})

    def function(self, name: str, endpoints: Mapping[str, str]) -> Function:
        env = {
            **self.sandbox.environment(IDENTITY),
            **endpoints,
            "HOME": str(self.sandbox.directory / "tmp"),
            "BASELINE_SOURCE": str(self.source),
            "BASELINE_FUNCTION": name.replace("-", "_"),
            "RESERVATIONS_TABLE": aws.name("reservations"),
            "AVAILABILITY_TABLE": aws.name("gpu-availability"),
            "QUEUE_URL": self.sandbox.aws.queue_url("reservation-queue"),
            "EKS_CLUSTER_NAME": "sandbox",
            "REGION": aws.REGION,
            "PRIMARY_AVAILABILITY_ZONE": aws.ZONES[0],
            "MAX_RESERVATION_HOURS": "48",
            "DEFAULT_TIMEOUT_HOURS": "8",
            "SUPPORTED_GPU_TYPES": json.dumps({sku: _describe(sku) for sku in SKUS}),
        }
        log = self.sandbox.processes.logs / f"baseline-{name}.log"
        return BaselineFunction(name, self.bootstrap, env, log)


def _describe(name: str) -> dict[str, object]:
    sku = fleet.SKUS[name]
    if "backing" not in sku:
        return {"gpus_per_instance": sku["gpus_per_node"]}
    return {
        "gpus_per_instance": sku["max_per_node"],
        "k8s_resource": f"nvidia.com/mig-{sku['profile']}",
        "node_gpu_type": sku["backing"],
    }
