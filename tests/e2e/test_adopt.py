"""Taking over from gpu-dev's Python backend, whose rows and pods are made here by hand."""

import io
import json
import uuid
import zipfile
from datetime import UTC, datetime, timedelta

import pytest

from e2e import messages
from e2e.command import gpuslice, gpuslice_json
from e2e.disks import Disks
from e2e.service import epoch, pod_name
from sandbox import aws, fleet
from sandbox.instance import NAMESPACE
from sandbox.kube import is_ready


def hours(offset):
    """A time as gpu-dev writes it when it has no fraction."""
    moment = datetime.now(UTC) + timedelta(hours=offset)
    return moment.replace(tzinfo=None, microsecond=0).isoformat()


class OldBackend:
    def __init__(self, service, directory):
        self.service, self.file, self.snapshots = service, directory / "snapshots.json", []

    def row(self, status, **attributes):
        row = {
            "reservation_id": str(uuid.uuid4()),
            "user_id": "alice",
            "github_user": "alice",
            "status": status,
            "gpu_type": "h100",
            "gpu_count": 1,
            "duration_hours": 4,
            "created_at": hours(-2),
            "expires_at": hours(2),
            "name": None,
            "failure_reason": None,
            "lambda_version": "0.7.15",
            "cli_version": "0.4.0",
            "no_persistent_disk": True,
        } | attributes
        self.service.aws.table("reservations").put_item(Item=row)
        return row["reservation_id"]

    def box(self, node, devices, status="active", name=None, volume=None, **attributes):
        reservation = attributes.pop("reservation_id", str(uuid.uuid4()))
        name = name or pod_name(reservation)
        pod = fleet.pod(name, node, devices | {"cpu": 4, "memory": "8Gi"}, namespace=NAMESPACE)
        pod["metadata"]["labels"] = {"app": "gpu-dev-pod", "reservation": name}
        if volume:
            pod["spec"]["volumes"] = [
                {"name": "dev-home", "awsElasticBlockStore": {"volumeID": self.store(volume)}}
            ]
        if node:
            self.service.kube.create(pod)
            self.service.wait(
                "a pod", lambda: is_ready(self.service.kube.get("Pod", name, NAMESPACE))
            )
        else:
            pod["spec"]["nodeSelector"] = {"GpuType": "none"}
            self.service.kube.create(pod)
        self.door(name)
        if status == "active":
            started = {"launched_at": hours(-2), "gpu_type": "H100", "ebs_volume_id": volume}
            attributes = started | attributes
        return self.row(status, reservation_id=reservation, pod_name=name, **attributes)

    def store(self, ebs_id):
        """Gives the stand-in CSI driver a volume or snapshot, with its own ID as its contents."""
        folder = self.service.sandbox.directory / "volumes" / ebs_id
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "notes.txt").write_text(ebs_id)
        return ebs_id

    def door(self, pod):
        spec = {"type": "NodePort", "selector": {"reservation": pod}, "ports": [{"port": 22}]}
        metadata = {"name": f"{pod}-ssh", "namespace": NAMESPACE}
        self.service.kube.create(
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}
        )

    def disk(self, name, user="alice", **attributes):
        row = {"user_id": user, "disk_name": name, "size_gb": 1024, "created_at": hours(-900)}
        self.service.aws.table("disks").put_item(Item=row | attributes)

    def snapshot(self, snapshot, disk, age, state="completed", **tags):
        tags = {"gpu-dev-user": "alice", "disk_name": disk} | tags
        self.snapshots.append(
            {
                "SnapshotId": self.store(snapshot),
                "StartTime": f"{hours(-age)}.123000+00:00",
                "State": state,
                "VolumeSize": 1024,
                "Tags": [{"Key": key, "Value": value} for key, value in tags.items()],
            }
        )

    def adopt(self, *args, code=0):
        self.file.write_text(json.dumps({"Snapshots": self.snapshots}))
        args = ("adopt", "--snapshots", self.file, *args)
        return gpuslice_json(self.service, *args, identity="admin", code=code)


@pytest.fixture
def old(service, tmp_path):
    """A cluster of gpu-dev's, with our triggers off until the test calls `service.start()`."""
    service.sandbox.add(
        [
            fleet.node("a", "h100"),
            fleet.node("b", "h100"),
            fleet.node("sliced", "h100", slices=fleet.ALL_BALANCED),
            fleet.node("cpu", "cpu-x86"),
        ]
    )
    return OldBackend(service, tmp_path)


def everything(service):
    tables = {
        table: sorted(json.dumps(row, sort_keys=True, default=str) for row in service.scan(table))
        for table in ("reservations", "disks", "ledger")
    }
    kinds = ("Pod", "Service", "PersistentVolume", "VolumeSnapshotContent")
    return tables, {
        (kind, item["metadata"]["uid"], str(item["metadata"].get("labels")))
        for kind in kinds
        for item in service.kube.list(kind)
    }


def pod_uids(service):
    pods = service.pods()
    assert not any("deletionTimestamp" in pod["metadata"] for pod in pods)
    return {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in pods}


def actions(lines):
    return {line["name"]: line["action"] for line in lines}


def gpus(count):
    return {"nvidia.com/gpu": count}


def test_live_boxes_go_on_and_a_second_run_changes_nothing(service, old):
    whole = old.box(
        "a",
        gpus(4),
        gpu_count=4,
        secondary_users=["Pal"],
        extension_error="stale",
        jupyter_enabled=True,
        jupyter_port=30888,
        jupyter_url="http://old.example:30888?token=s3cret",
        jupyter_token="s3cret",
        status_history=None,
    )
    sliced = old.box("sliced", {"nvidia.com/mig-2g.20gb": 1})
    warm = old.box("a", gpus(1), name="gpu-dev-h100-abc123", gpu_type="Unknown", user_id="bob")
    cpu = old.box("cpu", {}, gpu_type="Unknown", gpu_count=0, expires_at=int(epoch(hours(1))))
    starting = old.box("b", gpus(2), status="creating_server", gpu_count=2)
    for key in ("lock:1234", "ssh-key-cache-alice"):
        service.aws.table("reservations").put_item(Item={"reservation_id": key, "status": "active"})
    expiry, pods, before = service.row(whole)["expires_at"], pod_uids(service), everything(service)

    assert set(actions(old.adopt()["reservations"]).values()) == {"adopt"}
    assert everything(service) == before
    assert len(old.adopt("--apply")["reservations"]) == 5
    adopted = everything(service)
    assert old.adopt("--apply")["reservations"] == []
    assert everything(service) == adopted

    service.start()
    service.wait_status(starting, "active")
    service.sweep()
    rows = [service.row(reservation) for reservation in (whole, sliced, warm, cpu)]
    assert [(row["status"], row["gpu_type"], row["gpu_count"]) for row in rows] == [
        ("active", "h100", 4),
        ("active", "h100-mig-2g", 1),
        ("active", "h100", 1),
        ("active", "cpu-x86", 0),
    ]
    assert pod_uids(service) == pods
    assert not any(value is None for row in rows for value in row.values())
    assert (rows[0]["expires_at"], rows[0]["secondary_users"]) == (f"{expiry}.000000", ["Pal"])
    assert "s3cret" not in str(rows[0]) and "extension_error" not in rows[0]
    published = service.refresh()
    assert published["h100"]["available_gpus"] == 16 - 7
    assert published["h100-mig-2g"]["available_gpus"] == 7
    assert whole[:8] in service.cli("list")


def test_an_adopted_box_is_extended_and_cancelled_but_takes_no_new_user(service, old):
    box = old.box("a", gpus(1), name="gpu-dev-h100-abc123")
    expiry = epoch(service.row(box)["expires_at"])
    old.adopt("--apply")
    service.start()

    service.cli("edit", box[:8], "--extend", "1")
    refusal = service.cli("edit", box[:8], "--add-user", "pal")

    assert epoch(service.row(box)["expires_at"]) == expiry + 3600
    assert "started by the previous backend" in " ".join(refusal.split())
    service.cli("cancel", box[:8])
    service.wait_status(box, "cancelled")
    service.wait("its pod to go", lambda: not service.pods())
    service.wait("its Service to go", lambda: not service.kube.list("Service", NAMESPACE))


def test_waiters_keep_their_order_and_what_cannot_go_on_is_told(service, old):
    holders = [old.box(node, gpus(8), gpu_count=8) for node in "ab"]
    late = old.row("pending", gpu_count=8, created_at=hours(-1))
    early = old.box("", gpus(8), status="preparing", gpu_count="8", created_at=hours(-3))
    gone = old.row("active", launched_at=hours(-2), ssh_command=None)
    old.door(pod_name(gone))
    built = old.row("queued", dockerfile_base64_data="AAAA")
    unknown = old.row("queued", gpu_type="Unknown")
    overdue = old.box("sliced", {"nvidia.com/mig-1g.10gb": 1}, expires_at=hours(-1))

    report = actions(old.adopt("--apply")["reservations"])
    assert [report[row] for row in (early, gone, built, unknown)] == ["adopt", "end", "end", "end"]
    service.start()

    service.wait_statuses(active=2, queued=2, expired=2, failed=2)
    assert [service.row(row)["queue_position"] for row in (early, late)] == [1, 2]
    assert "--dockerimage" in service.row(built)["failure_reason"]
    assert service.row(overdue)["status"] == "expired"
    assert service.kube.get("Service", f"{pod_name(gone)}-ssh", NAMESPACE) is None
    service.cancel(holders[0])
    service.wait_status(early, "active")


def test_a_group_keeps_its_boxes_and_its_latest_end(service, old):
    group = str(uuid.uuid4())

    def member(index):
        parts = {"master_reservation_id": group, "node_index": index, "total_nodes": 3}
        return parts | {"is_multinode": True, "gpu_count": 8}

    later = hours(9)
    first = old.box("a", gpus(8), **member(0))
    extended = old.box("b", gpus(8), expires_at=later, duration_hours=11, **member(1))
    old.row("active", launched_at=hours(-2), **member(2))
    for part in messages.multinode(2):
        fields = ("is_multinode", "master_reservation_id", "node_index", "total_nodes", "gpu_count")
        old.row("queued", **{name: part[name] for name in fields})
    pods = pod_uids(service)

    old.adopt("--apply")
    service.start()
    service.sweep()

    service.wait_statuses(active=2, expired=1, queued=2)
    assert pod_uids(service) == pods
    assert epoch(service.row(first)["expires_at"]) == epoch(later)
    service.cancel(extended)
    service.wait_statuses(cancelled=2, expired=1, active=2)


def test_what_the_catalog_lacks_is_left_running_and_strays_are_named(service, old):
    service.sandbox.add([fleet.node("odd", "t4", labels={"GpuType": "v100"})])
    odd = old.box("odd", gpus(1), volume="vol-0aaa", disk_name="work")
    old.disk("work", in_use=True)
    elsewhere = old.row("active", namespace="other")
    idle = fleet.pod("gpu-dev-h100-idle", "a", gpus(1), namespace=NAMESPACE)
    idle["metadata"]["labels"] = {"app": "gpu-dev-warm"}
    service.kube.create(idle)
    before = everything(service)

    report = old.adopt("--apply", code=1)
    service.sweep()

    assert actions(report["reservations"]) == {odd: "leave", elsewhere: "leave"}
    assert actions(report["disks"]) == {"work": "leave"}
    assert report["stray_pods"] == ["gpu-dev-h100-idle"]
    assert everything(service)[1] == before[1] and service.statuses() == {"active": 2}


def test_no_box_is_ended_on_the_word_of_a_cluster_that_has_none_of_them(service, old):
    for _ in range(3):
        old.row("active", launched_at=hours(-2))

    report = old.adopt("--apply", code=1)

    assert "KUBECONFIG" in report["reservations"][0]["detail"]
    assert service.statuses() == {"active": 3}


def test_it_refuses_until_each_of_the_old_triggers_is_off(service, old):
    functions, events = service.aws.client("lambda"), service.aws.client("events")
    code = io.BytesIO()
    with zipfile.ZipFile(code, "w") as archive:
        archive.writestr("index.py", "def handler(event, context): pass")

    def function(name, runtime):
        made = functions.create_function(
            FunctionName=aws.name(name),
            Runtime=runtime,
            Handler="index.handler",
            Role=f"arn:aws:iam::{aws.ACCOUNT}:role/old",
            Code={"ZipFile": code.getvalue()},
            Timeout=900,
        )
        events.put_rule(Name=name, ScheduleExpression="rate(1 day)")
        events.put_targets(Rule=name, Targets=[{"Id": "1", "Arn": f"{made['FunctionArn']}:live"}])
        return made["FunctionName"]

    processor = function("reservation-processor", "python3.13")
    function("reservation-expiry", "provided.al2023")
    functions.create_function_url_config(FunctionName=processor, AuthType="AWS_IAM")
    mapping = functions.create_event_source_mapping(
        FunctionName=processor, EventSourceArn=aws.queue_arn("reservation-queue")
    )["UUID"]
    box = old.box("a", gpus(1))
    fresh = old.row("preparing", created_at=hours(0))
    before = everything(service)

    refusal = gpuslice(service, "adopt", "--apply", identity="admin", code=1).stdout

    assert everything(service) == before
    assert [line.split(maxsplit=3)[3] for line in refusal.splitlines() if "aws --" in line] == [
        f"lambda update-event-source-mapping --uuid {mapping} --no-enabled",
        "events disable-rule --name reservation-processor",
        f"lambda delete-function-url-config --function-name {processor}",
    ]
    functions.update_event_source_mapping(UUID=mapping, Enabled=False)
    events.disable_rule(Name="reservation-processor")
    functions.delete_function_url_config(FunctionName=processor)
    assert actions(old.adopt("--apply", code=1)["reservations"]) == {box: "adopt", fresh: "leave"}


def wrapped(service, kind, *path):
    """The EBS IDs that objects of this kind stand for, with what happens when one is deleted."""
    found = {}
    for item in service.kube.list(kind):
        spec = item["spec"]
        policy = spec.get("persistentVolumeReclaimPolicy") or spec.get("deletionPolicy")
        found[spec.get(path[0], {}).get(path[1])] = policy
    return found


def test_a_live_volume_is_retained_and_saved_when_its_box_ends(service, old):
    box = old.box("a", gpus(1), volume="vol-0aaa", disk_name="work")
    twin = old.box("a", gpus(1), volume="vol-0bbb", disk_name="work", created_at=hours(-1))
    zone = {"ebs_availability_zone": aws.ZONES[0]}
    old.row("active", launched_at=hours(-2), ebs_volume_id=old.store("vol-0ccc"), **zone)
    old.disk("work", in_use=True, attached_to_reservation=box, last_used=None)

    report = old.adopt("--apply")
    assert set(actions(report["disks"])) == {"work", f"work-{twin[:8]}", "default"}
    volumes = wrapped(service, "PersistentVolume", "csi", "volumeHandle")
    assert volumes == dict.fromkeys(["vol-0aaa", "vol-0bbb", "vol-0ccc"], "Retain")
    assert old.adopt("--apply")["disks"] == []

    service.start()
    disks = Disks(service)
    assert disks.wait_at_rest("default", sweeping=True)["snapshot_count"] == 1
    assert disks.row("work")["in_use"]
    service.cancel(box)
    assert disks.read(disks.reserve("work", "h100")) == "vol-0aaa"
    assert disks.read(disks.reserve("default", "h100")) == "vol-0ccc"


def test_a_disk_starts_from_its_newest_snapshot_or_is_left(service, old):
    for name in ("work", "saving", "stale", "renamed-away"):
        old.disk(name, snapshot_count=2)
    old.disk("empty")
    old.disk("clone", clone_source_snapshot="snap-0source")
    old.disk("binned", is_deleted=True, delete_date=hours(240)[:10], snapshot_count=1)
    old.snapshot("snap-0older", "work", 50)
    old.snapshot("snap-0newest", "work", 5)
    old.snapshot("snap-0renamed", "renamed", 5)
    old.snapshot("snap-0binned", "binned", 5, **{"delete-date": hours(240)[:10]})
    old.snapshot("snap-0purged", "purged", 5, **{"delete-date": hours(-24)[:10]})
    old.snapshot("snap-0before", "saving", 50)
    old.snapshot("snap-0pending", "saving", 1, state="pending")
    old.snapshot("snap-0stale", "stale", 50)
    old.row("expired", launched_at=hours(-9), disk_name="stale", ebs_volume_id="vol-0unsaved")
    waiter = old.row("queued", no_persistent_disk=False, disk_name="saving")

    unaided = gpuslice_json(service, "adopt", "--apply", identity="admin", code=1)
    report = old.adopt("--apply", code=1)

    assert set(actions(unaided["disks"]).values()) == {"leave"}
    left = {line["name"]: line["detail"] for line in report["disks"] if line["action"] == "leave"}
    assert set(left) == {"saving", "stale", "renamed-away"}
    assert "vol-0unsaved" in left["stale"] and "--accept alice/stale" in left["stale"]
    assert actions(report["reservations"]) == {waiter: "leave"}
    assert wrapped(service, "VolumeSnapshotContent", "source", "snapshotHandle") == dict.fromkeys(
        ["snap-0newest", "snap-0renamed", "snap-0source", "snap-0binned"], "Retain"
    )
    assert Disks(service).row("binned")["is_deleted"]

    service.start()
    refused = service.reserve(no_persistent_disk=False, disk_name="stale", until="failed")
    assert "gpuslice adopt" in service.row(refused)["failure_reason"]
    old.snapshots[-2]["State"] = "completed"
    report = old.adopt("--apply", "--accept", "alice/stale", "--accept", "alice/renamed-away")
    assert [line["detail"] for line in report["disks"]] == [
        "empty",
        "from snap-0pending",
        "from snap-0stale",
    ]
    service.wait_status(waiter, "active")
    assert Disks(service).read(waiter) == "snap-0pending"
