"""The unmodified gpu-dev CLI and SDK, against the whole service."""

import re

import pexpect
import pytest

from e2e.service import PATIENCE_SECONDS, epoch
from sandbox import fleet, stock_client


def start_h100s(service):
    service.start(fleet.node("whole", "h100"), fleet.node("cut", "h100", slices=fleet.ALL_BALANCED))
    service.refresh()


def free_in(avail_output, sku):
    return int(re.search(rf"│[ └├─]*{sku} +│ +(\d+)", avail_output, re.IGNORECASE)[1])


@pytest.mark.parametrize("version", stock_client.VERSIONS)
@pytest.mark.parametrize(
    ("sku", "total", "resource"),
    [("h100", 8, "nvidia.com/gpu"), ("h100-mig-1g", 16, "nvidia.com/mig-1g.10gb")],
)
def test_avail_reserve_list_show_and_cancel(service, version, sku, total, resource):
    def cli(command):
        return service.cli(*command.split(), version=version)

    start_h100s(service)
    assert free_in(cli("avail"), sku) == total

    reserved = cli(f"reserve --no-interactive --gpu-type {sku} --gpus 2 --hours 2")
    [row] = service.scan("reservations")
    short_id = row["reservation_id"][:8]
    assert (row["status"], row["user_id"], row["cli_version"]) == ("active", "alice", version)
    [pod] = service.pods()
    assert pod["spec"]["containers"][0]["resources"]["limits"][resource] == "2"
    way_in = f"-p {service.sandbox.state['ports']['gateway']} 127.0.0.1' dev@{row['pod_name']}"
    assert way_in in reserved
    assert not service.kube.list("Service", "gpu-dev"), "a box takes no port of the cluster"

    service.wait_free(sku, total - 2)
    assert re.search(rf"{short_id}.*│ 2\D.*H100.*active", cli("list"), re.IGNORECASE)
    shown = cli(f"show {short_id}")
    assert f"dev@{row['pod_name']}" in shown
    assert "Invalid" not in shown

    cli(f"cancel {short_id}")
    service.wait_status(row["reservation_id"], "cancelled")
    service.wait_until_nothing_is_left()
    service.wait_free(sku, total)


def test_the_old_clients_menu_shows_true_free_slice_counts(service):
    start_h100s(service)
    service.reserve("h100-mig-1g", 3)
    service.reserve("h100-mig-3g", 1)
    service.sandbox.add([fleet.pod("job", "cut", {"nvidia.com/mig-2g.20gb": 2})])
    service.refresh()

    env = service.client_environment() | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with pexpect.spawn(
        str(stock_client.program("0.5.3")),
        ["reserve", "--gpu-type", "h100"],
        env=env,
        encoding="utf-8",
        dimensions=(60, 200),
        timeout=PATIENCE_SECONDS,
    ) as terminal:
        terminal.expect("Full GPUs")
        menu = terminal.before

    offered = set(re.findall(r"(\d+GB) slices?\D+\[(\d+) free\]", menu))
    assert offered == {("10GB", "13"), ("20GB", "6"), ("40GB", "7")}


@pytest.mark.parametrize("version", stock_client.VERSIONS)
def test_the_cli_prints_why_a_request_is_refused(service, version):
    start_h100s(service)

    command = "reserve --no-interactive --gpu-type h100 --gpus 1 --hours 1"
    output = service.cli(*command.split(), user="nokeys", version=version)

    [row] = service.scan("reservations")
    assert row["status"] == "failed"
    assert "key" in row["failure_reason"]
    assert row["failure_reason"][:40] in output


def test_the_cli_extends_and_is_told_when_it_cannot(service):
    start_h100s(service)
    reservation = service.reserve(hours=30)
    before = epoch(service.row(reservation)["expires_at"])

    service.cli("edit", reservation[:8], "--extend", "1.5", "--no-interactive")
    assert epoch(service.row(reservation)["expires_at"]) == pytest.approx(before + 5400, abs=0.01)

    refused = service.cli("edit", reservation[:8], "--extend", "24", "--no-interactive")
    assert "16.5" in refused
    # Left in the row, the error would fail the user's next attempt too.
    row = service.wait_row(reservation, lambda row: "extension_error" not in row)
    assert row["duration_hours"] == 31.5


def test_the_cli_reserves_two_nodes(service):
    service.start(fleet.node("a", "h100"), fleet.node("b", "h100"))
    service.refresh()

    command = "reserve --no-interactive --no-persist -t h100 -g 16 -h 1 --distributed"
    service.cli(*command.split())

    assert service.statuses() == {"active": 2}


def test_the_sdk_reserves_extends_and_cancels(service):
    start_h100s(service)

    output = service.sdk("print(client.reserve(gpu_type='h100-mig-1g', hours=1).id)")
    reservation = output.split()[-1]
    assert service.row(reservation)["status"] == "active"

    service.sdk(f"client.get({reservation!r}).extend(2)")
    row = service.wait_row(reservation, lambda row: row["duration_hours"] == 3)
    assert epoch(row["expires_at"]) - epoch(row["launched_at"]) == pytest.approx(3 * 3600)

    service.sdk(f"client.get({reservation!r}).cancel()")
    service.wait_statuses(cancelled=1)
    service.wait_until_nothing_is_left()
