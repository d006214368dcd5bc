"""A cluster with objects as large as a real one's, in which half the devices are in use."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from sandbox import Json, aws, fleet
from sandbox.instance import Sandbox
from sandbox.processes import wait_for

# Every ten nodes.
MIX = ("h100", "h100", "h100-mig", "b200", "h200", "a100", "t4", "l4", "a10g", "cpu-x86")
SKUS = sorted({*MIX, "h100-mig-1g", "h100-mig-2g", "h100-mig-3g"} - {"h100-mig"})
# How full each kind's nodes are, in turn.
LOADS = (0.0, 1.0, 0.5)
DEVICES_A_JOB = 4
DAEMONS = {
    "kube-system": ("cni", "proxy", "ebs-csi", "efs-csi", "efa-plugin"),
    "gpu-operator": ("toolkit", "device-plugin", "discovery", "exporter", "validator"),
}
REGISTRY = "registry.example.invalid"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def node(name: str, kind: str, zone: str) -> Json:
    """With the labels of Node Feature Discovery, and the kubelet's list of images."""
    features = {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{n}": "true" for n in range(40)}
    slices = fleet.ALL_BALANCED if kind == "h100-mig" else None
    made = fleet.node(name, kind.removesuffix("-mig"), slices=slices, zone=zone, labels=features)
    made["status"]["images"] = [
        {
            "names": [f"{REGISTRY}/image-{n}@sha256:{_digest(str(n))}", f"{REGISTRY}/image-{n}:v1"],
            "sizeBytes": 40_000_000 * n,
        }
        for n in range(1, 21)
    ]
    return made


def _template(name: str) -> Json:
    """The size of a typical system daemon."""
    folders = [f"host-{n}" for n in range(3)]
    container = {
        "name": name,
        "image": f"{REGISTRY}/{name}:v1.20.4",
        "args": [f"--option-{n}=value" for n in range(4)],
        "env": [{"name": f"DAEMON_SETTING_{n}", "value": "false"} for n in range(10)],
        "volumeMounts": [{"name": folder, "mountPath": f"/{folder}"} for folder in folders],
        "livenessProbe": {"httpGet": {"path": "/healthz", "port": 9808}},
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}},
    }
    labels = {"app.kubernetes.io/name": name, "controller-revision-hash": _digest(name)[:10]}
    spec = {
        "containers": [container],
        "tolerations": [{"operator": "Exists"}],
        "volumes": [{"name": folder, "hostPath": {"path": f"/{folder}"}} for folder in folders],
    }
    return {"metadata": {"labels": labels}, "spec": spec}


def _pod(name: str, namespace: str, host: str, template: Json, **metadata: object) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": template["metadata"] | {"name": name, "namespace": namespace, **metadata},
        "spec": template["spec"] | {"nodeName": host},
    }


def _jobs(host: Json, load: float) -> Iterator[Json]:
    name, numbers = host["metadata"]["name"], itertools.count()
    for resource, count in host["status"]["allocatable"].items():
        used = int(int(count) * load) if resource.startswith("nvidia.com/") else 0
        for first in range(0, used, DEVICES_A_JOB):
            template = _template("job")
            limits = {resource: str(min(DEVICES_A_JOB, used - first))}
            template["spec"]["containers"][0]["resources"]["limits"] = limits
            yield _pod(f"job-{name}-{next(numbers)}", "default", name, template)


class Cluster:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.kube = sandbox, sandbox.kube
        self.kinds: Counter[str] = Counter()
        self.daemon_sets = [
            self._daemon_set(name, namespace)
            for namespace, names in DAEMONS.items()
            for name in names
        ]
        for gpu_type in {kind.removesuffix("-mig") for kind in MIX}:
            sandbox.aws.create_group(f"{fleet.GROUP_PREFIX}-{gpu_type}", gpu_type, 1)

    @property
    def size(self) -> int:
        return self.kinds.total()

    def grow(self, size: int) -> None:
        nodes, pods = [], list[Json]()
        for kind in itertools.islice(itertools.cycle(MIX), self.size, size):
            number = self.kinds[kind]
            self.kinds[kind] += 1
            nodes.append(node(f"{kind}-{number}", kind, aws.ZONES[0]))
            pods += [*self.daemons(nodes[-1]), *_jobs(nodes[-1], LOADS[number % len(LOADS)])]
        self.add(nodes, pods)

    def add(self, nodes: Iterable[Json], others: Iterable[Json]) -> None:
        self.sandbox.add(nodes)
        with ThreadPoolExecutor(4) as executor:
            for _ in executor.map(self.kube.create, others):
                pass
        pending = {"fieldSelector": "status.phase=Pending", "resourceVersion": "0"}
        wait_for(
            "the pods to start",
            lambda: not self.kube.http.get("/api/v1/pods", params=pending).json()["items"],
            seconds=900,
        )

    def free(self, kind: str, devices_a_node: int) -> int:
        loads = itertools.islice(itertools.cycle(LOADS), self.kinds[kind])
        return sum(devices_a_node - int(devices_a_node * load) for load in loads)

    def daemons(self, host: Json) -> Iterator[Json]:
        node_name = host["metadata"]["name"]
        for daemon_set in self.daemon_sets:
            name, namespace, uid = (daemon_set["metadata"][k] for k in ("name", "namespace", "uid"))
            owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": uid}
            yield _pod(
                f"{name}-{node_name}",
                namespace,
                node_name,
                _template(name),
                ownerReferences=[owner | {"controller": True}],
            )

    def weigh(self) -> tuple[int, int]:
        """Bytes of JSON: a node's, and a daemon pod's."""
        host = f"{MIX[0]}-0"
        namespace, (daemon, *_) = next(iter(DAEMONS.items()))
        paths = self.kube.path("Node", host), self.kube.path("Pod", f"{daemon}-{host}", namespace)
        node_size, pod_size = (len(self.kube.http.get(path).content) for path in paths)
        return node_size, pod_size

    def _daemon_set(self, name: str, namespace: str) -> Json:
        """No controller acts on it, but pods whose owner is missing would be collected."""
        template = _template(name)
        return self.kube.create(
            {
                "apiVersion": "apps/v1",
                "kind": "DaemonSet",
                "metadata": {"name": name, "namespace": namespace},
                "spec": {
                    "selector": {"matchLabels": template["metadata"]["labels"]},
                    "template": template,
                },
            }
        )
