"""Makes the emulator's EKS cluster be the sandbox's Kubernetes.

It stands between clients and the emulator, so that DescribeCluster names the real API server,
and it is that server's token webhook: like EKS, it has STS say who signed a token, and answers
with the groups of their access entry. A managed node group gets its Auto Scaling group and Nodes.
"""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from botocore.exceptions import ClientError

from sandbox import Json, aws, fleet
from sandbox.instance import Sandbox

CLUSTER = "research"
EFFECTS = {"NO_SCHEDULE": "NoSchedule"}


class Eks(ThreadingHTTPServer):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.sandbox = sandbox
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.http = httpx.Client(trust_env=False, timeout=120)
        # The emulator makes these IDs up; the real ones are in the EC2 emulator.
        self.network: Json = {}
        # The emulator forgets a node group's launch template.
        self.launch_template: Json = {}
        self.admitted: set[str] = set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def write_webhook_config(self, file: Path) -> Path:
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "eks", "cluster": {"server": f"{self.url}/authenticate"}}],
            "contexts": [{"name": "eks", "context": {"cluster": "eks"}}],
            "current-context": "eks",
        }
        file.write_text(json.dumps(config))
        return file

    def describe(self, cluster: Json) -> Json:
        authority = (self.sandbox.directory / "ca.pem").read_bytes()
        return cluster | {
            "endpoint": f"https://127.0.0.1:{self.sandbox.state['ports']['kube-apiserver']}",
            "certificateAuthority": {"data": base64.b64encode(authority).decode()},
            "resourcesVpcConfig": cluster["resourcesVpcConfig"] | self.network,
        }

    def launch(self, group: Json) -> None:
        [scaling_group] = group["resources"]["autoScalingGroups"]
        size = group["scalingConfig"]["desiredSize"]
        taints = [taint | {"effect": EFFECTS[taint["effect"]]} for taint in group["taints"]]
        for instance in self.sandbox.aws.create_group(scaling_group["name"], "none", size):
            node = fleet.node(instance, "cpu-x86", labels=group["labels"])
            del node["metadata"]["labels"]["GpuType"]
            self.sandbox.add([node | {"spec": {"taints": taints}}])

    def review(self, token: str) -> Json:
        signer = self._signer(token)
        if signer.endswith(":root"):  # It made the cluster.
            groups = ["system:masters"]
        elif role := re.search(r":assumed-role/([^/]+)/", signer):
            try:
                entry = self.sandbox.aws.client("eks").describe_access_entry(
                    clusterName=CLUSTER, principalArn=f"arn:aws:iam::{aws.ACCOUNT}:role/{role[1]}"
                )
            except ClientError:
                return {"authenticated": False}
            groups = entry["accessEntry"]["kubernetesGroups"]
        else:
            return {"authenticated": False}
        self.admitted.update(groups)
        return {"authenticated": True, "user": {"username": signer, "groups": groups}}

    def _signer(self, token: str) -> str:
        signed = httpx.URL(
            base64.urlsafe_b64decode(token.removeprefix("k8s-aws-v1.") + "==").decode()
        )
        # Whichever host the token names, only the emulator is asked.
        reply = self.http.get(
            httpx.URL(self.sandbox.aws.ministack, query=signed.query),
            headers={"Host": signed.netloc.decode(), "x-k8s-aws-id": CLUSTER},
        )
        found = re.search(r"<Arn>(.+)</Arn>", reply.text)
        return found[1] if found else ""


class Handler(BaseHTTPRequestHandler):
    server: Eks

    def _serve(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        target = httpx.URL(self.path)
        status, content_type = 200, "application/json"
        if target.path == "/authenticate":
            review = json.loads(body)
            verdict = {"status": self.server.review(review["spec"]["token"])}
            content = json.dumps(review | verdict).encode()
        else:
            url = self.server.sandbox.aws.ministack + target.raw_path.decode()
            reply = self.server.http.request(
                self.command, url, headers=self.headers.items(), content=body
            )
            status, content = reply.status_code, reply.content
            content_type = reply.headers.get("Content-Type", content_type)
            if target.path == f"/clusters/{CLUSTER}" and reply.is_success:
                cluster = self.server.describe(reply.json()["cluster"])
                content = json.dumps({"cluster": cluster}).encode()
            if (self.command, target.path) == ("POST", f"/clusters/{CLUSTER}/node-groups"):
                self.server.launch_template = json.loads(body)["launchTemplate"]
                self.server.launch(reply.raise_for_status().json()["nodegroup"])
            if target.path.startswith(f"/clusters/{CLUSTER}/node-groups/") and reply.is_success:
                group = reply.json()["nodegroup"] | {"launchTemplate": self.server.launch_template}
                content = json.dumps({"nodegroup": group}).encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, format: str, *args: object) -> None:
        pass
