"""A real Kubernetes control plane on loopback."""

import json
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

import trustme

from . import SCHEMA, tools
from .kube import Kube, is_ready, read_manifests
from .processes import Processes, is_listening, wait_for

PORTS = ("etcd", "etcd-peer", "kube-apiserver")
DRA_GATES = "DRAPartitionableDevices=true,DRADeviceTaints=true"
CONTROLLERS = (
    "garbage-collector-controller",
    "serviceaccount-controller",
    "resourceclaim-controller",
    "persistentvolume-binder-controller",
    "persistentvolumeclaim-protection-controller",
    "persistentvolume-protection-controller",
    "deployment-controller",
    "replicaset-controller",
)
# Only pods that really run need Services to lead somewhere, and the cluster's certificate.
CONTROLLERS_FOR_REAL_NODES = (
    "endpointslice-controller",
    "root-ca-certificate-publisher-controller",
)
# Real nodes are in other network namespaces. They and their pods know the API server by these.
ADDRESS_FOR_NODES, ADDRESS_FOR_PODS = "198.18.0.1", "172.20.0.1"
SERVICE_ACCOUNTS = {"gateway": "system:serviceaccount:gpuslice-gateway:gateway"}


def kubeconfig(directory: Path, identity: str = "admin") -> Path:
    return directory / f"kubeconfig-{identity}"


def start_storage(processes: Processes, ports: Mapping[str, int]) -> None:
    client, peer = (f"http://127.0.0.1:{ports[name]}" for name in ("etcd", "etcd-peer"))
    flags = {
        "data-dir": "etcd",
        "listen-client-urls": client,
        "advertise-client-urls": client,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
        "unsafe-no-fsync": "true",
    }
    _start(processes, "etcd", flags)
    processes.wait_until("etcd", lambda: is_listening(ports["etcd"]))


def start_api_server(
    processes: Processes, ports: Mapping[str, int], identities: Iterable[str], real_nodes: bool
) -> None:
    """Each identity is a user and a group `gpuslice:<identity>`, whose requests are audited."""
    directory, port = processes.directory, ports["kube-apiserver"]
    _write_certificates(directory)
    groups = {identity: f"gpuslice:{identity}" for identity in identities}
    with open(directory / "tokens.csv", "w") as tokens:
        for identity, group in {"admin": "system:masters", **groups, "gateway": "pods"}.items():
            token = secrets.token_hex()
            user = SERVICE_ACCOUNTS.get(identity, f"gpuslice:{identity}")
            tokens.write(f"{token},{user},{identity},{group}\n")
            _write_kubeconfig(directory, identity, port, token)
    policy = {
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [{"level": "Metadata", "userGroups": list(groups.values())}],
    }
    (directory / "audit-policy.json").write_text(json.dumps(policy))
    flags = {
        "etcd-servers": f"http://127.0.0.1:{ports['etcd']}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": str(port),
        "endpoint-reconciler-type": "none",
        "tls-cert-file": "tls.pem",
        "tls-private-key-file": "tls.pem",
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": "tls.pem",
        "service-account-signing-key-file": "tls.pem",
        "service-cluster-ip-range": "172.20.0.0/16",
        # With device taints on, the scheduler waits for this API.
        "runtime-config": "resource.k8s.io/v1alpha3=true",
        "allow-privileged": "true",
        # No node controller runs to lift the taint that this plugin puts on new nodes.
        "disable-admission-plugins": "TaintNodesByCondition",
        # The stand-in kubelet points Hostname at loopback, and its other addresses are made up.
        "kubelet-preferred-address-types": "InternalIP" if real_nodes else "Hostname",
        "audit-policy-file": "audit-policy.json",
        "audit-log-path": "logs/audit.log",
        # The stand-in kubelet speaks WebSocket, not SPDY.
        "feature-gates": f"{DRA_GATES},TranslateStreamCloseWebsocketRequests=false",
    }
    _start(processes, "kube-apiserver", flags)


def install(kube: Kube) -> None:
    """Applies infra's RBAC and every manifest in cluster/, definitions first."""
    files = [SCHEMA / "rbac.yaml", *sorted((Path(__file__).parent / "cluster").glob("*.yaml"))]
    items = [item for file in files for item in read_manifests(file)]
    definitions = [item for item in items if item["kind"] == "CustomResourceDefinition"]
    for definition in definitions:
        kube.apply(definition)
    wait_for(
        "the custom resource definitions",
        lambda: (
            all(map(is_ready, kube.list("CustomResourceDefinition")))
            and all(kube.serves(item["spec"]["names"]["kind"]) for item in definitions)
        ),
    )
    for item in items:
        if item not in definitions:
            kube.apply(item)


def start_controllers(processes: Processes, kube: Kube, real_nodes: bool) -> None:
    flags = {
        "kubeconfig": str(kubeconfig(processes.directory)),
        "secure-port": "0",
        "leader-elect": "false",
        "kube-api-qps": "500",
        "kube-api-burst": "1000",
        "feature-gates": DRA_GATES,
    }
    _start(processes, "kube-scheduler", flags)
    own_flags = {
        "controllers": ",".join(CONTROLLERS + (CONTROLLERS_FOR_REAL_NODES if real_nodes else ())),
        "flex-volume-plugin-dir": "tmp/flex",
        "root-ca-file": "ca.pem",
    }
    _start(processes, "kube-controller-manager", flags | own_flags)
    # Pods are refused until their namespace has its default account.
    processes.wait_until(
        "kube-controller-manager",
        lambda: all(
            kube.get("ServiceAccount", "default", namespace["metadata"]["name"])
            for namespace in kube.list("Namespace")
        ),
    )


def _start(processes: Processes, name: str, flags: Mapping[str, str]) -> None:
    arguments = [f"--{flag}={value}" for flag, value in flags.items()]
    processes.start(name, [tools.path("kubernetes") / "bin" / name, *arguments])


def _write_certificates(directory: Path) -> None:
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    server = authority.issue_cert("127.0.0.1", "localhost", ADDRESS_FOR_NODES, ADDRESS_FOR_PODS)
    server.private_key_and_cert_chain_pem.write_to_path(directory / "tls.pem")


def _write_kubeconfig(directory: Path, identity: str, port: int, token: str) -> None:
    cluster = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(directory / "ca.pem"),
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": identity, "user": {"token": token}}],
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": identity}}],
        "current-context": "sandbox",
    }
    kubeconfig(directory, identity).write_text(json.dumps(config, indent=2))
