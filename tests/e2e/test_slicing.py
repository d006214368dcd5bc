"""Declared and on-demand layouts, carried out by the reconciler and the stand-in mig-manager."""

import json

import yaml

from e2e import dra
from e2e.command import gpuslice
from sandbox import fleet

CONFIG, STATE = "nvidia.com/mig.config", "nvidia.com/mig.config.state"
MANAGER, PLUGIN = "nvidia.com/gpu.deploy.mig-manager", "nvidia.com/gpu.deploy.device-plugin"
WHOLE = {"gpu": 8}
BALANCED = {f"mig-{profile}": count for profile, count in fleet.ALL_BALANCED.items()}
ON_DEMAND = {"gpuslice/slicing": "on-demand"}


def managed(name, gpu_type="h100", labels=None, **steering):
    """An unsliced node that mig-manager has set up."""
    set_up = {MANAGER: "true", PLUGIN: "true", CONFIG: "all-disabled", STATE: "success"}
    annotations = {f"sandbox.gpuslice/{k.replace('_', '-')}": str(v) for k, v in steering.items()}
    return fleet.node(name, gpu_type, labels=set_up | (labels or {}), annotations=annotations)


def layout(service, *args, text=None, code=0):
    """Runs `gpuslice layout`, with a file of this text as its last argument."""
    file = service.sandbox.directory / "layout.yaml"
    file.write_text(text or "")
    return gpuslice(service, "layout", *args, *([file] if text else []), code=code)


def assign(service, name, *command, code=0, **assignment):
    file = yaml.safe_dump({"assign": [{"layout": name, **assignment}]})
    return layout(service, *(command or ["apply"]), text=file, code=code)


def devices(service, name):
    allocatable = service.kube.get("Node", name)["status"]["allocatable"].items()
    prefix = "nvidia.com/"
    return {k.removeprefix(prefix): int(n) for k, n in allocatable if prefix in k and n != "0"}


def is_cordoned(service, name):
    return service.kube.get("Node", name)["spec"].get("unschedulable", False)


def metadata(service, name):
    return service.kube.get("Node", name)["metadata"]


def wait_settled(service, name, expected):
    def is_settled():
        item = next((i for i in service.scan("ledger") if i["item"] == f"n#{name}"), None)
        is_fenced = item and json.loads(item["body"])["node"]["slicing"]["change"]
        return devices(service, name) == expected and not is_fenced

    service.wait(f"{name} to have {expected}", is_settled)
    assert "sandbox.gpuslice/mig-victims" not in metadata(service, name).get("annotations", {})


def wait_outcomes(service, events, *outcomes):
    def seen():
        return sorted(event["detail"]["outcome"] for event in events())

    service.wait(f"{outcomes}", lambda: len(seen()) >= len(outcomes), seconds=180)
    assert seen() == sorted(outcomes)


def test_sixteen_slices_on_an_idle_whole_node_need_no_operator(service):
    service.start(managed("a", labels=ON_DEMAND), managed("fixed", "h200"))
    row = service.refresh()["h100-mig-1g"]
    assert (row["available_gpus"], row["available_by_reslicing"]) == (0, 56)

    slices = service.reserve("h100-mig-1g", 16)

    limits = service.pod(slices)["spec"]["containers"][0]["resources"]["limits"]
    assert limits["nvidia.com/mig-1g.10gb"] == "16"
    assert not is_cordoned(service, "a")
    assert metadata(service, "fixed")["labels"][CONFIG] == "all-disabled"

    whole = service.reserve("h100", 8, user="bob", until="queued")
    service.cancel(slices)
    service.wait_status(whole, "active")
    wait_settled(service, "a", WHOLE)


def test_a_single_strategy_node_is_sliced_on_demand_too(service):
    service.start(managed("a", labels=ON_DEMAND | {"nvidia.com/mig.strategy": "single"}))

    slices = service.reserve("h100-mig-1g", 16)

    assert (
        service.pod(slices)["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
        == "16"
    )
    wait_settled(service, "a", {"gpu": 56})
    assert service.refresh()["h100"]["available_gpus"] == 0


def test_plan_shows_each_gpu_and_changes_nothing(service):
    service.start(managed("a"))
    before = service.scan("ledger")

    shown = assign(service, "six-whole-two-balanced", "plan", "--json", node="a")

    gpus = json.loads(shown.stdout)["nodes"][0]["gpus"]
    assert [gpu["before"] for gpu in gpus] == ["whole"] * 8
    assert [gpu["after"] for gpu in gpus] == ["whole"] * 6 + ["2 x 1g.10gb + 2g.20gb + 3g.40gb"] * 2
    assert service.scan("ledger") == before


def test_a_layout_that_a_node_cannot_have_is_refused_and_nothing_is_stored(service):
    single = managed("single", labels={"nvidia.com/mig.strategy": "single"})
    unmanaged = fleet.node("unmanaged", "h100")
    service.start(single, unmanaged, managed("ampere", "a100"), *dra.partitionable("dynamic", 1))

    for node, cause in [
        ("single", "under the single strategy"),
        ("ampere", "allow_reset"),
        ("dynamic", "DRA driver"),
        ("unmanaged", "runs no mig-manager"),
        ("typo", "no node of that name"),
    ]:
        assert cause in assign(service, "all-balanced", node=node, code=1).stderr

    assert not [item for item in service.scan("ledger") if item["scope"] == "layouts"]


def test_a_declared_layout_waits_for_every_user_and_evicts_none(service):
    group = {fleet.GROUP_LABEL: f"{fleet.GROUP_PREFIX}-h100-cr0"}
    service.start(managed("a", labels=group), fleet.pod("job", "a", {"nvidia.com/gpu": 1}))
    ours = service.reserve("h100", 1)

    assign(service, "all-balanced", group="h100-cr0")
    service.wait("the cordon", lambda: is_cordoned(service, "a"))
    waiter = service.reserve("h100-mig-3g", 1, user="bob", until="queued")
    service.cancel(ours)
    service.wait_until_nothing_is_left()
    requests = len(service.kubernetes_requests())
    service.wait("more looks", lambda: len(service.kubernetes_requests()) > requests + 15)
    assert metadata(service, "a")["labels"][CONFIG] == "all-disabled"
    assert "draining" in layout(service, "status").stdout

    service.kube.delete("Pod", "job", "default")
    service.wait_status(waiter, "active")
    wait_settled(service, "a", BALANCED)


def test_drift_is_repaired_and_somebody_elses_cordon_stays(service):
    service.start(managed("a"))
    service.kube.patch("Node", "a", {"spec": {"unschedulable": True}})
    assign(service, "all-balanced", node="a")
    wait_settled(service, "a", BALANCED)

    service.kube.patch("Node", "a", {"metadata": {"labels": {CONFIG: "all-disabled"}}})
    service.wait("the drift", lambda: devices(service, "a") == WHOLE)
    service.sandbox.invoke("mig-reconciler")

    wait_settled(service, "a", BALANCED)
    assert is_cordoned(service, "a")
    layout(service, "forget", "--node", "a")
    assert "No layout is stored" in layout(service, "status").stdout


def test_an_imported_resource_is_applied_though_the_kubelet_lags(service):
    split = {"profile": "3g.40gb", "computeInstances": ["1c.3g.40gb", "2c.3g.40gb"]}
    gpu = {"gpu": 7, "migEnabled": True, "gpuInstances": [split, {"profile": "2g.20gb"}]}
    resource = {
        "apiVersion": "operators.riskfuel.com/v1alpha1",
        "kind": "MigOperator",
        "spec": {"nodes": {"a": {"devices": [gpu]}}},
    }
    service.start(managed("a", mig_lag=6))
    imported = layout(service, "import", text=yaml.safe_dump(resource))

    layout(service, "apply", text=imported.stdout)

    wait_settled(service, "a", {"gpu": 7, "mig-2g.20gb": 1})


def test_a_failed_change_is_undone_and_its_waiter_goes_elsewhere(service):
    events = service.listen("Layout Changed")
    service.start(managed("broken", labels=ON_DEMAND, mig="fail"))
    waiter = service.reserve("h100-mig-1g", 16, until="queued")

    wait_outcomes(service, events, "failed", "restored")
    wait_settled(service, "broken", WHOLE)
    assert not is_cordoned(service, "broken")

    service.sandbox.add([managed("sound", labels=ON_DEMAND)])
    service.wait_status(waiter, "active", sweeping=True)
    assert service.pod(waiter)["spec"]["nodeName"] == "sound"


def test_a_hung_node_stays_fenced_until_mig_manager_recovers(service):
    events = service.listen("Layout Changed")
    service.start(managed("a", mig="hang"), settings={"GPUSLICE_RESLICE_DEADLINE_SECONDS": "20"})
    assign(service, "all-balanced", node="a")

    wait_outcomes(service, events, "failed", "stuck")
    assert is_cordoned(service, "a") and "stuck" in layout(service, "status").stdout
    waiter = service.reserve("h100", 8, until="queued")

    service.steer("a", "mig", None)
    service.wait_status(waiter, "active")
    wait_settled(service, "a", WHOLE)


def test_missing_devices_get_a_restart_of_the_plugin_and_no_drain(service):
    service.start(managed("a"), settings={"GPUSLICE_RESLICE_SECONDS": "4"})
    assign(service, "all-balanced", node="a")
    wait_settled(service, "a", BALANCED)
    box, config = service.reserve("h100-mig-3g"), metadata(service, "a")["labels"][CONFIG]

    gone = {"nvidia.com/mig-1g.10gb": "0"}
    service.kube.patch(
        "Node", "a", {"status": {"capacity": gone, "allocatable": gone}}, status=True
    )
    service.sandbox.invoke("mig-reconciler")

    wait_settled(service, "a", BALANCED)
    assert metadata(service, "a")["labels"][CONFIG] == config
    assert service.row(box)["status"] == "active"


def test_a_plugin_that_mig_manager_leaves_paused_is_brought_back(service):
    events = service.listen("Layout Changed")
    service.start(
        managed("a", mig="time-out"), settings={"GPUSLICE_RESLICE_DEADLINE_SECONDS": "12"}
    )

    assign(service, "all-balanced", node="a")

    wait_outcomes(service, events, "failed", "restored")
    wait_settled(service, "a", WHOLE)
    assert "paused the device plugin" in " ".join(layout(service, "status").stdout.split())


def test_a_waiter_leaves_a_change_that_is_overdue(service):
    settings = {"GPUSLICE_RESLICE_DEADLINE_SECONDS": "900"}
    service.start(managed("hung", labels=ON_DEMAND, mig="hang"), settings=settings)
    waiter = service.reserve("h100-mig-1g", 16, until="queued")
    service.wait("the run", lambda: metadata(service, "hung")["labels"].get(STATE) == "pending")

    service.sandbox.add([managed("sound", labels=ON_DEMAND)])

    service.wait_status(waiter, "active", sweeping=True)
    assert service.pod(waiter)["spec"]["nodeName"] == "sound"


def test_a_full_config_map_loses_only_our_oldest_unused_entries(service):
    name, namespace = "gpuslice-mig-config", "gpu-operator"
    theirs = [{"device-filter": "0x233010DE", "devices": "all", "mig-enabled": False}]
    written = {f"gpuslice-old-{age}": age for age in range(240)}
    configs = dict.fromkeys([*written, "theirs"], theirs)
    config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {
            "name": name,
            "namespace": namespace,
            "annotations": {"gpuslice/entries": json.dumps(written)},
        },
        "data": {"config.yaml": json.dumps({"version": "v1", "mig-configs": configs})},
    }
    service.start(config_map, managed("a"), managed("b", labels={CONFIG: "gpuslice-old-0"}))

    assign(service, "all-balanced", node="a")

    wait_settled(service, "a", BALANCED)
    text = service.kube.get("ConfigMap", name, namespace)["data"]["config.yaml"]
    kept = yaml.safe_load(text)["mig-configs"]
    assert configs.keys() - kept.keys() == {f"gpuslice-old-{age}" for age in (1, 2, 3)}
    assert kept["theirs"] == theirs and "all-disabled" in kept
