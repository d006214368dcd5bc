"""Builds image/Dockerfile with buildah, on a Debian base, since no registry can be relied on."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from box import debian
from sandbox import ROOT, tools

ARGUMENTS = dict(
    re.findall(r'^ARG (\w+)="?([^"\n]*)', (ROOT / "image/Dockerfile").read_text(), re.M)
)
PINS = ARGUMENTS["PYTHON_PACKAGES"].split()
BASE = "docker.io/library/debian:bookworm-slim"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


@pytest.fixture
def buildah(tmp_path):
    policy = tmp_path / "policy.json"
    policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    (tmp_path / "registries.conf").write_text('unqualified-search-registries = ["docker.io"]\n')
    storage = [f"--root={tmp_path}/storage", f"--runroot={tmp_path}/run", "--storage-driver=vfs"]
    env = os.environ | {
        "BUILDAH_ISOLATION": "chroot",
        "CONTAINERS_REGISTRIES_CONF": str(tmp_path / "registries.conf"),
    }

    def run(command, *arguments):
        trust = [f"--signature-policy={policy}"] if command in ("from", "commit", "build") else []
        line = ["unshare", "--mount", debian.buildah(), *storage, command, *trust, *arguments]
        return subprocess.run(line, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    yield run
    run("rm", "--all")
    run("rmi", "--all", "--force")


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_the_pins_install_together_and_torch_has_the_cuda_of_the_base(architecture):
    uv = [tools.path("python") / "bin/uv", "--cache-dir", tools.CACHE / "uv", "pip", "compile", "-"]
    ubuntu = ["--python-version=3.12", f"--python-platform={architecture}-manylinux_2_39"]

    resolved = subprocess.check_output([*uv, *ubuntu], input="\n".join(PINS), text=True)

    [cuda] = re.findall(r"^nvidia/cuda:([\d.]+)-", ARGUMENTS["BASE"])
    assert f"cuda-toolkit=={cuda}" in resolved.split()
    assert all("==" in pin for pin in PINS)


def test_the_image_builds_and_has_what_a_box_needs(buildah):
    empty = buildah("from", "scratch").strip()
    buildah("add", empty, debian.layers() / "debian.tar", "/")
    buildah("config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", empty)
    buildah("commit", empty, BASE)
    uv = next(pin for pin in PINS if pin.startswith("uv=="))
    arguments = {"BASE": BASE, "EFA_VERSION": "", "PYTHON_PACKAGES": f"--cert=/run/ca.crt {uv}"}
    options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    # pip must trust what this machine trusts, which may be a mirror.
    mounts = [f"--volume={Path(CERTIFICATES).resolve()}:/run/ca.crt:ro"]

    buildah("build", "--pull-never", "--tag=localhost/box", *options, *mounts, ROOT / "image")

    container = buildah("from", "--pull-never", "localhost/box").strip()
    checks = "uv --version; test -w /opt/venv/bin; gcc -dumpmachine; /opt/gpuslice/bin/rsync -V"
    said = buildah("run", "--user=1081", container, "sh", "-ec", checks)
    assert uv.replace("==", " ") in said
    assert "rsync  version" in said
