"""Makes the gateway's container image, and pushes it to ECR, with no container tools.

The image holds the program and its C library, and no shell. OpenTofu runs this file to push it:

    gateway_image.py REGION REPOSITORY LAYOUT

Standard library only: this runs on the system's Python 3.
"""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

MEDIA_TYPE = "application/vnd.oci.image"
LIBRARIES = ["ld-linux-x86-64.so.2", "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0"]


def write_layout(program: Path, glibc: Path, layout: Path) -> None:
    """Writes an OCI image layout. The same program always gives the same digest."""
    shutil.rmtree(layout, ignore_errors=True)
    (layout / "blobs/sha256").mkdir(parents=True)

    def store(kind: str, content: bytes) -> dict[str, Any]:
        blob = {"mediaType": f"{MEDIA_TYPE}.{kind}", "digest": _digest(content)}
        _file_of(layout, blob).write_bytes(content)
        return {**blob, "size": len(content)}

    layer = io.BytesIO()
    files = {"gateway": program, **{f"lib64/{name}": glibc / name for name in LIBRARIES}}
    with tarfile.open(fileobj=layer, mode="w") as archive:
        for name, file in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = file.stat().st_size, 0o555
            archive.addfile(entry, io.BytesIO(file.read_bytes()))
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": ["/gateway"]},
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer.getvalue())]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{MEDIA_TYPE}.manifest.v1+json",
        "config": store("config.v1+json", json.dumps(config).encode()),
        "layers": [store("layer.v1.tar+gzip", gzip.compress(layer.getvalue(), mtime=0))],
    }
    manifests = [store("manifest.v1+json", json.dumps(manifest).encode())]
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (layout / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))


def push(region: str, repository: str, layout: Path) -> None:
    """ECR refuses a layer or an image that it has already, so each is looked for first."""

    def ecr(command: str, *options: str) -> Any:
        where = [f"--region={region}", f"--repository-name={repository}", "--output=json"]
        return json.loads(subprocess.check_output(["aws", "ecr", command, *where, *options]))

    [image] = json.loads((layout / "index.json").read_text())["manifests"]
    if ecr("batch-get-image", f"--image-ids=imageDigest={image['digest']}")["images"]:
        return
    manifest = json.loads(_file_of(layout, image).read_text())
    for blob in [manifest["config"], *manifest["layers"]]:
        digest = f"--layer-digests={blob['digest']}"
        found = ecr("batch-check-layer-availability", digest)["layers"]
        if any(layer["layerAvailability"] == "AVAILABLE" for layer in found):
            continue
        upload = f"--upload-id={ecr('initiate-layer-upload')['uploadId']}"
        # One part can hold 20 MiB, which is several times the whole image.
        span = ["--part-first-byte=0", f"--part-last-byte={blob['size'] - 1}"]
        content = f"--layer-part-blob=fileb://{_file_of(layout, blob)}"
        ecr("upload-layer-part", upload, *span, content)
        ecr("complete-layer-upload", upload, digest)
    ecr(
        "put-image",
        f"--image-manifest=file://{_file_of(layout, image)}",
        f"--image-manifest-media-type={image['mediaType']}",
        f"--image-digest={image['digest']}",
    )


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _file_of(layout: Path, blob: dict[str, Any]) -> Path:
    return layout.joinpath("blobs", *blob["digest"].split(":"))


if __name__ == "__main__":
    push(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
