"""The network of the sandbox with real nodes. Each machine is a network namespace.

    laptop -- balancer -- control plane -- node-1, node-2

The control plane's namespace is the caller's own, which must be a new one, so nothing leads out.
"""

import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from sandbox import SandboxError, control_plane
from sandbox.processes import Processes, wait_for

from . import debian

# All of these are set aside for documentation and benchmarks.
LAPTOP = "203.0.113.2"
GATEWAY = "192.0.2.22"
AWS = "192.0.2.43"
BALANCER = "198.18.0.2"
CONTROL_PLANE = control_plane.ADDRESS_FOR_NODES
GATEWAY_NAME = "gateway.sandbox.test"


@dataclass(frozen=True)
class Host:
    """The namespace that a process holds or, with no process, the caller's."""

    pid: int | None = None

    @classmethod
    def create(cls, processes: Processes, name: str) -> "Host":
        processes.start(f"{name}-network", ["/usr/bin/unshare", "--net", "/bin/sleep", "infinity"])
        host, ours = cls.of(processes, name), Path("/proc/self/ns/net").readlink()
        wait_for(f"{name}'s network", lambda: Path(f"/proc/{host.pid}/ns/net").readlink() != ours)
        host.run("ip link set lo up")
        return host

    @classmethod
    def of(cls, processes: Processes, name: str) -> "Host":
        if not (holder := processes.find(f"{name}-network")):
            raise SandboxError(f"the sandbox has no {name}: run `make up-box` first")
        return cls(holder.pid)

    @property
    def enter(self) -> list[str]:
        """Runs the command that follows in this namespace."""
        return ["/usr/bin/nsenter", f"--target={self.pid}", "--net"] if self.pid else []

    def run(self, *lines: str) -> None:
        command = [*self.enter, "/bin/sh", "-ec", "\n".join(lines)]
        subprocess.run(command, env={"PATH": debian.search_path()}, check=True)

    def set(self, **settings: int) -> None:
        """Sets sysctls under net, with `__` for each dot. Those belong to the namespace."""
        paths = {name.replace("__", "/"): value for name, value in settings.items()}
        self.run(*(f"echo {value} >/proc/sys/net/{path}" for path, value in paths.items()))

    def add_rules(self, rules: str) -> None:
        self.run("nft -f - <<'END'", rules, "END")

    def attach(self, other: "Host", name: str, here: str, there: str) -> None:
        """Gives `other` an address, and a default route through this host."""
        self.run(
            f"ip link add {name} type veth peer name eth0 netns {other.pid}",
            f"ip address add {here} peer {there} dev {name}",
            f"ip link set {name} up",
        )
        other.run(
            f"ip address add {there} peer {here} dev eth0",
            "ip link set eth0 up",
            f"ip route add default via {here}",
        )


def create(processes: Processes, ports: dict[str, int]) -> None:
    """Everything but the nodes, which attach themselves."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SandboxError("this needs a network of its own: use `make test-box` or `make up-box`")
    control, balancer = Host(), Host.create(processes, "balancer")
    control.attach(balancer, "balancer", CONTROL_PLANE, BALANCER)
    balancer.attach(Host.create(processes, "laptop"), "laptop", GATEWAY, LAPTOP)
    control.run(*(f"ip route add {address} via {BALANCER}" for address in (LAPTOP, GATEWAY)))
    balancer.set(ipv4__ip_forward=1)

    # The API server and the emulator listen on loopback, as in any sandbox.
    control.set(ipv4__ip_forward=1, ipv4__conf__all__route_localnet=1)
    served = f"{{ {ports['kube-apiserver']}, {ports['ministack']} }}"
    control.add_rules(f"""
        table ip loopback {{
            chain prerouting {{
                type nat hook prerouting priority dstnat
                ip daddr {CONTROL_PLANE} tcp dport {served} dnat to 127.0.0.1
            }}
        }}""")
