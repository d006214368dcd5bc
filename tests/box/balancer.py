"""Stands in for the Network Load Balancer of infra/modules/gateway, and for the way to AWS.

It follows the Network Load Balancer guide's "Health checks" and "Edit target group attributes". It
forwards packets and ends no connection itself, chooses a healthy target by a hash of each flow,
keeps the client's address, uses every target if none is healthy, and forgets a silent flow. The
laptop reaches nothing else through it.

Run as a program in its namespace, this file makes the health checks.
"""

import socket
import sys
import time
from collections.abc import Sequence

from sandbox import ROOT, tools
from sandbox.processes import Processes

from . import network, node
from .network import Host

SSH_PORT, HEALTH_PORT = 30022, 30023
INTERVAL_SECONDS, TIMEOUT_SECONDS, THRESHOLD = 5, 3, 2
IDLE_SECONDS = 350


def start(processes: Processes, aws_port: int) -> None:
    host = Host.of(processes, "balancer")
    host.add_rules(f"""
        table ip balancer {{
            chain targets {{}}
            chain prerouting {{
                type nat hook prerouting priority dstnat
                ip daddr {network.GATEWAY} tcp dport 22 jump targets
                ip daddr {network.AWS} tcp dport {aws_port} dnat to {network.CONTROL_PLANE}
            }}
            # An operator works beside the nodes, whose answers would otherwise skip the balancer.
            chain postrouting {{
                type nat hook postrouting priority srcnat
                ip saddr {network.CONTROL_PLANE} ip daddr != {network.LAPTOP} masquerade
            }}
            chain forward {{
                type filter hook forward priority filter
                ct status dnat accept
                meta l4proto tcp reject with tcp reset
                reject
            }}
        }}""")
    host.set(netfilter__nf_conntrack_tcp_loose=0)
    set_idle_timeout(host, IDLE_SECONDS)
    variables = {"PYTHONPATH": str(ROOT / "tests"), "XDG_CACHE_HOME": str(tools.CACHE.parent)}
    processes.start("balancer", [*host.enter, sys.executable, "-m", __name__], variables)


def set_idle_timeout(host: Host, seconds: int) -> None:
    host.set(netfilter__nf_conntrack_tcp_timeout_established=seconds)


def healthy_targets(processes: Processes) -> list[str]:
    lines = (processes.logs / "balancer.log").read_text().splitlines()
    return lines[-1].split()[1:] if lines else []


def _answers(target: str) -> bool:
    with socket.socket() as probe:
        probe.settimeout(TIMEOUT_SECONDS)
        return probe.connect_ex((target, HEALTH_PORT)) == 0


def _send_to(targets: Sequence[str]) -> None:
    choices = ", ".join(f"{index} : {target}" for index, target in enumerate(targets))
    flow = f"jhash ip saddr . tcp sport mod {len(targets)}"
    Host().add_rules(f"""
        flush chain ip balancer targets
        add rule ip balancer targets ip protocol tcp dnat to {flow} map {{ {choices} }} : {SSH_PORT}
    """)


def _check_health() -> None:
    everyone = [machine.address for machine in node.MACHINES]
    results: dict[str, list[bool]] = {target: [] for target in everyone}
    healthy: set[str] = set()
    _send_to(everyone)
    while True:
        began, before = time.monotonic(), set(healthy)
        for target, earlier in results.items():
            latest = results[target] = [*earlier, _answers(target)][-THRESHOLD:]
            if all(latest):
                healthy.add(target)
            elif latest == [False] * THRESHOLD:
                healthy.discard(target)
        if healthy != before:
            _send_to(sorted(healthy) or everyone)
            print("healthy:", *sorted(healthy), flush=True)
        time.sleep(max(0, began + INTERVAL_SECONDS - time.monotonic()))


if __name__ == "__main__":
    _check_health()
