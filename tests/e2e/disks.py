"""What a test does to disks, and what it can see of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from e2e.service import Service
from sandbox import Json
from sandbox.instance import NAMESPACE
from sandbox.stock_client import LATEST

CLAIM, SNAPSHOT = "PersistentVolumeClaim", "VolumeSnapshot"


class Disks:
    def __init__(self, service: Service) -> None:
        self.service, self.kube = service, service.kube

    def reserve(self, name: str | None = None, gpu_type: str = "t4", **fields: Any) -> str:
        """With no name, as the client's default request does."""
        named = {"disk_name": name} if name else {}
        return self.service.reserve(gpu_type, no_persistent_disk=False, **named, **fields)

    def ask(self, action: str, user: str = "alice", **fields: str) -> None:
        self.service.deliver({"action": action, "user_id": user, "version": LATEST, **fields})

    def steer(self, key: str, value: object) -> None:
        annotations = {f"sandbox.gpuslice/{key}": str(value)}
        patch = {"metadata": {"annotations": annotations}}
        self.kube.patch("VolumeSnapshotClass", "gpuslice-disk", patch)

    def row(self, name: str = "default", user: str = "alice") -> Json:
        key = {"user_id": user, "disk_name": name}
        return dict(self.service.aws.table("disks").get_item(Key=key).get("Item", {}))

    def names(self, kind: str) -> list[str]:
        return sorted(item["metadata"]["name"] for item in self.kube.list(kind))

    def folder(self, reservation_id: str, path: str = "/home/dev") -> Path | None:
        """The directory that a box has at this path, if that is a claim."""
        pod = self.kube.get("Pod", self.service.row(reservation_id)["pod_name"], NAMESPACE)
        assert pod
        mounts = pod["spec"]["containers"][0]["volumeMounts"]
        names = [mount["name"] for mount in mounts if mount["mountPath"] == path]
        for volume in pod["spec"]["volumes"]:
            if volume["name"] in names and (source := volume.get("persistentVolumeClaim")):
                claim = self.kube.get(CLAIM, source["claimName"], NAMESPACE)
                assert claim
                return self.service.sandbox.directory / "volumes" / str(claim["spec"]["volumeName"])
        return None

    def write(self, reservation_id: str, text: str) -> None:
        self._notes(reservation_id).write_text(text)

    def read(self, reservation_id: str) -> str | None:
        notes = self._notes(reservation_id)
        return notes.read_text() if notes.exists() else None

    def fill(self, name: str | None, text: str) -> None:
        """Uses a disk once, and waits until it is saved."""
        box = self.reserve(name)
        self.write(box, text)
        self.service.cancel(box)
        self.wait_at_rest(name or "default")

    def wait_row(self, name: str, holds: Callable[[Json], object], sweeping: bool = False) -> Json:
        def probe() -> Json | None:
            row = self.row(name)
            return row if row and holds(row) else None

        return self.service.wait(f"disk {name} to change", probe, sweeping=sweeping)

    def wait_at_rest(self, name: str = "default", sweeping: bool = False) -> Json:
        return self.wait_row(
            name, lambda row: not (row["in_use"] or row["is_backing_up"]), sweeping
        )

    def wait_for_count(self, kind: str, count: int, sweeping: bool = False) -> None:
        self.service.wait(
            f"{count} of {kind}", lambda: len(self.names(kind)) == count, sweeping=sweeping
        )

    def _notes(self, reservation_id: str) -> Path:
        home = self.folder(reservation_id)
        assert home, "the box has no persistent disk"
        return home / "notes.txt"
