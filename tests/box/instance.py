"""A sandbox with real nodes, in which users reach their boxes as they do in a deployment."""

import json
import shlex
import sys
from string import Template

import yaml

from sandbox import ROOT, SCHEMA, Json, control_plane, fleet, gateway, tools
from sandbox.instance import NAMESPACE, Sandbox, Settings
from sandbox.processes import wait_for

from . import balancer, debian, images, laptop, network, node

GATEWAY_NAMESPACE = "gpuslice-gateway"
COREFILE = """
.:53 {{
    kubernetes cluster.local {{
        kubeconfig {kubeconfig}
    }}
    cache 30
}}
"""


class BoxSandbox(Sandbox):
    has_real_nodes = True

    def start(self, profile: str = "dev") -> None:
        """Starts everything but the functions. A failure leaves nothing running."""
        self.start_backends(profile)
        try:
            self.aws.provision()
            network.create(self.processes, self.state["ports"])
            images.write_all(self.directory, debian.jupyter() / "bin")
            for machine in node.MACHINES:
                node.start(self, machine)
            for archive in images.ARCHIVES:
                (self.directory / archive).unlink()
            self._start_cluster_services()
            laptop.install(self.directory / "laptop-venv", laptop.wheel(), *laptop.stock_packages())
            for machine in node.MACHINES:
                node.wait_until_ready(self, machine)
            self.fit_nodes()
            self._deploy_gateway()
        except BaseException:
            self.down()
            raise

    def serve(self, settings: Settings | None = None, *, schedules: bool = True) -> None:
        """(Re)starts the functions, with `settings` over those that real nodes need."""
        needed = {
            "IMAGE": images.DEFAULT,
            "GATEWAY": network.GATEWAY_NAME,
            "RANKED_PODS": "true",
            "POD_OVERLAY": self._write_overlay(),
            "SHARED_STORAGE_CLASS": "gpuslice-shared",
            "GRACE_SECONDS": "30",
            "NODE_LOSS_SECONDS": "300",
        }
        variables = {f"GPUSLICE_{name}": value for name, value in needed.items()}
        self.start_functions(variables | dict(settings or {}), schedules=schedules)
        self.invoke("availability-updater")

    def fit_nodes(self) -> None:
        node.fit(self, node.WHOLE, node.GPU_TYPE)
        node.fit(self, node.SLICED, "h100", fleet.ALL_BALANCED)

    def gateway_pods(self) -> list[Json]:
        return self.kube.list("Pod", GATEWAY_NAMESPACE)

    def wait_for_targets(self, count: int) -> None:
        """Waits until the balancer finds the gateway healthy on just so many nodes."""
        self.processes.wait_until(
            "balancer", lambda: len(balancer.healthy_targets(self.processes)) == count
        )

    def _start_cluster_services(self) -> None:
        """The API server and CoreDNS run outside the nodes. kube-proxy leads pods to them."""
        corefile = COREFILE.format(kubeconfig=control_plane.kubeconfig(self.directory))
        (self.directory / "Corefile").write_text(corefile)
        self.processes.start("coredns", [debian.cluster_tools() / "coredns"])
        dns = {"name": "dns", "protocol": "UDP", "port": 53}
        metadata = {"name": "kube-dns", "namespace": "kube-system"}
        spec = {"clusterIP": node.DNS_SERVICE, "ports": [dns]}
        self.kube.create(
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}
        )
        api = {"name": "https", "port": self.state["ports"]["kube-apiserver"]}
        for namespace, name, port in [
            ("kube-system", "kube-dns", dns),
            ("default", "kubernetes", api),
        ]:
            labels = {"kubernetes.io/service-name": name}
            self.kube.create(
                {
                    "apiVersion": "discovery.k8s.io/v1",
                    "kind": "EndpointSlice",
                    "metadata": {"name": name, "namespace": namespace, "labels": labels},
                    "addressType": "IPv4",
                    "endpoints": [{"addresses": [network.CONTROL_PLANE]}],
                    "ports": [port],
                }
            )

    def _deploy_gateway(self) -> None:
        metadata = {"name": "host-key", "namespace": GATEWAY_NAMESPACE}
        data = {"host_key": (self.directory / gateway.KEY_FILE).read_text()}
        self.kube.create(
            {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}
        )
        manifests = Template((SCHEMA / "gateway.yaml").read_text()).substitute(
            image=images.GATEWAY, namespace=NAMESPACE, host_key=self.state["gateway_key"]
        )
        for manifest in yaml.safe_load_all(manifests):
            self.kube.apply(manifest)

        def ready_replicas() -> object:
            deployment = self.kube.get("Deployment", "gateway", GATEWAY_NAMESPACE) or {}
            return deployment["status"].get("readyReplicas")

        wait_for("the gateway's pods", lambda: ready_replicas() == len(node.MACHINES))
        balancer.start(self.processes, self.state["ports"]["ministack"])
        self.wait_for_targets(len(node.MACHINES))

    def _write_overlay(self) -> str:
        """Jupyter, and the Python that it runs on, come from the machine."""
        mounts = {"jupyter": str(debian.jupyter()), "python": str(tools.path("python"))}
        container = {
            "name": "gpu-dev",
            "env": [{"name": "FROM_OVERLAY", "value": "yes"}],
            "volumeMounts": [
                {"name": name, "mountPath": path, "readOnly": True} for name, path in mounts.items()
            ],
        }
        volumes = [{"name": name, "hostPath": {"path": path}} for name, path in mounts.items()]
        overlay = self.directory / "overlay.yaml"
        overlay.write_text(json.dumps({"spec": {"containers": [container], "volumes": volumes}}))
        return str(overlay)

    def _write_commands(self) -> None:
        """The sandbox has a network of its own, so each command enters that first."""
        holder = self.processes.find("etcd")
        enter = network.Host(holder.pid if holder else None).enter
        places = [f"PYTHONPATH={ROOT / 'tests'}", f"XDG_CACHE_HOME={tools.CACHE.parent}"]
        own = [*enter, "env", *places, sys.executable, "-m", "box", f"--directory={self.directory}"]
        kubeconfig = f"--kubeconfig={control_plane.kubeconfig(self.directory)}"
        commands = {
            "laptop": [*own, "laptop", "--"],
            "gpu-dev": [*own, "laptop", "--", "gpu-dev"],
            "kubectl": [*enter, str(tools.path("kubernetes") / "bin/kubectl"), kubeconfig],
            "gpuslice": [*own, "operator", "--", str(self.binary("gpuslice"))],
        }
        for name, words in commands.items():
            command = self.directory / "bin" / name
            command.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            command.chmod(0o755)
