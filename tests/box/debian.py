"""What real nodes need: their programs, and root file systems for the test images.

Everything is unpacked into the tools' cache; nothing is installed on the machine.
Run with a network, this file installs it all and prints the path of an `ip` command.
"""

import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sandbox import tools

TOOLKIT_SCRIPT = Path(__file__).parents[2] / "image/toolkit.sh"
PROGRAMS = ["containerd", "runc", "containernetworking-plugins", "mmdebstrap"]
NETWORK_TOOLS = {"ip": "bin/ip", "tc": "sbin/tc", "nft": "usr/sbin/nft"}
NETWORK_PACKAGES = [
    *("iproute2", "libbpf1", "libelf1", "libbsd0", "libmd0", "libmnl0"),
    *("nftables", "libnftables1", "libnftnl11", "libxtables12", "libjansson4", "libedit2"),
]
BUILDAH_PACKAGES = [
    "buildah",
    "libassuan0",
    "libdevmapper1.02.1",
    "libgpgme11",
    "libsubid4",
    "patchelf",
]
SUITE = "bookworm"


def _run(*command: str | Path, cwd: Path | None = None) -> None:
    subprocess.run(command, check=True, cwd=cwd, stdin=subprocess.DEVNULL, stdout=sys.stderr)


def _unpack(packages: list[str], into: Path) -> None:
    into.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as downloads:
        _run("apt-get", "update", "-qq")
        _run("apt-get", "download", "-qq", *packages, cwd=Path(downloads))
        for package in Path(downloads).iterdir():
            _run("dpkg", "--extract", package, into)


def programs() -> Path:
    """A prefix with containerd, ctr, runc and the CNI plugins."""
    return tools.once("box-programs", PROGRAMS, lambda prefix: _unpack(PROGRAMS, prefix))


def network_tools() -> Path:
    """A folder with ip, tc and nft, which find their own libraries."""

    def install(prefix: Path) -> None:
        _unpack(NETWORK_PACKAGES, prefix / "root")
        libraries = ":".join(f"{prefix}/root/{usr}lib/x86_64-linux-gnu" for usr in ("", "usr/"))
        for name, program in NETWORK_TOOLS.items():
            command = f'LD_LIBRARY_PATH="{libraries}" exec "{prefix}/root/{program}" "$@"'
            (prefix / name).write_text(f"#!/bin/sh\n{command}\n")
            (prefix / name).chmod(0o755)

    return tools.once("box-network", [*NETWORK_PACKAGES, *NETWORK_TOOLS], install)


def buildah() -> Path:
    """It starts itself again with no environment, so its libraries' path is written into it."""

    def install(prefix: Path) -> None:
        _unpack(BUILDAH_PACKAGES, prefix)
        libraries = ":".join(f"{prefix}/{usr}lib/x86_64-linux-gnu" for usr in ("", "usr/"))
        programs = prefix / "usr/bin"
        _run(programs / "patchelf", "--force-rpath", "--set-rpath", libraries, programs / "buildah")

    return tools.once("buildah", BUILDAH_PACKAGES, install) / "usr/bin/buildah"


def cluster_tools() -> Path:
    return tools.conda("box-cluster", ["kubernetes-node=1.34.3", "coredns=1.8.4"]) / "bin"


@functools.cache
def search_path() -> str:
    """A PATH with all of these programs."""
    folders = [network_tools(), cluster_tools(), programs() / "usr/bin", programs() / "usr/sbin"]
    return ":".join([*map(str, folders), "/usr/sbin:/usr/bin:/sbin:/bin"])


def layers() -> Path:
    """`debian.tar` (no sshd, sudo or rsync), `sudo/` to lay over it, and `toolkit/`."""

    def install(prefix: Path) -> None:
        _unpack(["sudo"], prefix / "sudo")
        (prefix / "toolkit/opt").mkdir(parents=True)
        # mmdebstrap runs the Dockerfile's toolkit stage in a chroot, after saving the bare system.
        hooks = [
            f'tar -C "$1" --one-file-system --exclude=./var/cache/apt --exclude=./var/lib/apt/lists'
            f' -cf "{prefix}/debian.tar" .',
            f'upload "{TOOLKIT_SCRIPT}" /toolkit.sh',
            'chroot "$1" sh /toolkit.sh',
            f'cp -a "$1/opt/gpuslice" "{prefix}/toolkit/opt/"',
        ]
        mmdebstrap = programs() / "usr/bin/mmdebstrap"
        options = [f"--customize-hook={hook}" for hook in hooks]
        _run("unshare", "--mount", mmdebstrap, "--variant=apt", *options, SUITE, "/dev/null")

    return tools.once("box-layers", [SUITE, TOOLKIT_SCRIPT.read_text()], install)


def jupyter() -> Path:
    return tools.pip("jupyter", ["jupyterlab==4.4.10"])


if __name__ == "__main__":
    if not shutil.which("apt-get"):
        raise SystemExit("make test-box builds its images with apt, so it needs Debian 12.")
    jupyter()
    layers()
    search_path()
    print(network_tools() / "ip")
