"""The test's images, put together from Debian's packages as archives that containerd can load."""

import hashlib
import io
import json
import tarfile
from collections.abc import Mapping
from pathlib import Path

from sandbox import Json, SandboxError
from sandbox.instance import TARGET_DIR

from . import debian

REGISTRY = "example.invalid/gpuslice"
# Debian with sudo, and the toolkit that image/Dockerfile adds to any base.
DEFAULT = f"{REGISTRY}/devbox:test"
# Somebody's application image: no sshd, sudo or rsync, and not run as root.
ORDINARY = f"{REGISTRY}/ordinary:test"
# No C library, no /etc and no shell.
EMPTY = f"{REGISTRY}/empty:test"
PAUSE = f"{REGISTRY}/pause:test"
# The very image that `make deploy` pushes.
GATEWAY = f"{REGISTRY}/gateway:test"
ARCHIVES = ("images.tar", "gateway.tar")

SYSTEM_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ARCHITECTURE = "amd64"


def write_all(directory: Path, extra_path: Path) -> None:
    """`extra_path` joins the default image's PATH."""
    layers = debian.layers()
    base = (layers / "debian.tar").read_bytes()
    toolkit, sudo = (_folder_layer(layers / name) for name in ("toolkit", "sudo"))
    # dev must be able to pass through /root, where the cache with Jupyter may be.
    way_in = _files_layer({"root/": b""})
    application = _files_layer({"workspace/app.txt": b"from the image\n"})
    ordinary = {
        "Env": [f"{SYSTEM_PATH}:/opt/app/bin", 'FROM_IMAGE=it\'s "here" $HOME'],
        "User": "nobody",
        "Entrypoint": ["/bin/sh", "-c"],
        "Cmd": ["trap exit TERM; echo $$ >/workspace/entrypoint-pid; sleep infinity & wait"],
    }
    images: dict[str, tuple[list[bytes], Json]] = {
        DEFAULT: ([base, sudo, toolkit, way_in], {"Env": [f"{SYSTEM_PATH}:{extra_path}"]}),
        ORDINARY: ([base, application], ordinary),
        EMPTY: ([application], {}),
        PAUSE: ([toolkit], {"Entrypoint": ["/opt/gpuslice/bin/sleep", "365d"]}),
    }
    # One archive, so that a layer is stored and unpacked once.
    files: dict[str, bytes] = {}

    def store(content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()
        files[digest] = content
        return digest

    manifest = []
    for name, (contents, config) in images.items():
        digests = [store(content) for content in contents]
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]}
        described = {
            "architecture": ARCHITECTURE,
            "os": "linux",
            "config": config,
            "rootfs": rootfs,
        }
        manifest.append(
            {"Config": store(json.dumps(described).encode()), "RepoTags": [name], "Layers": digests}
        )
    files["manifest.json"] = json.dumps(manifest).encode()
    (directory / "images.tar").write_bytes(_files_layer(files))
    (directory / "gateway.tar").write_bytes(_gateway_archive())


def _gateway_archive() -> bytes:
    layout = TARGET_DIR / "lambda/gateway"
    if not layout.exists():
        raise SandboxError(f"{layout} is missing: run `make package`")
    found = (file for file in layout.rglob("*") if file.is_file())
    files = {str(file.relative_to(layout)): file.read_bytes() for file in found}
    index = json.loads(files["index.json"])
    index["manifests"][0]["annotations"] = {"io.containerd.image.name": GATEWAY}
    return _files_layer(files | {"index.json": json.dumps(index).encode()})


def _folder_layer(folder: Path) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        # Packages still have a /lib, which would replace the system's link to /usr/lib.
        for entry in sorted(set(folder.iterdir()) - {folder / "lib"}):
            archive.add(entry, entry.name)
    return buffer.getvalue()


def _files_layer(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            if name.endswith("/"):
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
