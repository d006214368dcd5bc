"""Each way in that the stock client offers, from a laptop that reaches only the gateway and AWS."""

import json
import re
import shlex

import pytest

from box import laptop
from box.node import GPU_TYPE, SLICE
from sandbox import stock_client

NO_DISK = ("-h", "2", "--disk", "none")


def printed(output, label):
    return re.search(rf"{label}: +(.+?)[ │]*$", output, re.MULTILINE)[1]


def connect(users, box, user, version=stock_client.LATEST):
    with users.spawn(f"{users.client_program(version)} connect {box.id[:8]}", user) as terminal:
        terminal.expect_exact(f"know this box as {box.name}")
        terminal.sendline("echo $((6 * 7)) $GPU_DEV_GPU_TYPE; exit")
        terminal.expect_exact(f"42 {box.row['gpu_type']}")


def open_in_editor(users, line, user):
    """VS Code and Cursor pipe a script to a shell, and reach their server through a SOCKS port."""
    words = shlex.split(line)
    host = words[words.index("--remote") + 1].removeprefix("ssh-remote+")
    # VS Code ignores these, but the client prints them, so both ways must work.
    options = [f"-o{words[at + 1]}" for at, word in enumerate(words) if word == "--ssh-option"]
    for extra in ([], options) if options else ([],):
        ssh = ["ssh", "-v", "-T", "-D", "41080", "-o", "ConnectTimeout=15", *extra, host, "bash"]
        assert users.run(*ssh, user=user, typed=f"cd {words[-1]} && pwd\n") == "/home/dev\n"


def submit(users, folder, user):
    folder.mkdir(exist_ok=True)
    (folder / "job.sh").write_text('echo "$(cat input) on $GPU_DEV_GPU_TYPE" >result\n')
    (folder / "input").write_text("trained")
    options = ["--gpu-type", SLICE, "--no-persistent-disk", "--runtime", folder]
    return users.attempt("gpu-dev", "submit", *options, "--", "bash", "job.sh", user=user)


def test_the_laptop_reaches_no_node_or_box_but_through_the_gateway(users):
    box = users.reserve_box(*NO_DISK, sku=SLICE)
    api_port = users.sandbox.state["ports"]["kube-apiserver"]

    for host, port in [
        (box.row["pod_ip"], 22),
        (box.row["node_ip"], 30022),
        ("198.18.0.1", api_port),
    ]:
        refused = users.attempt("bash", "-c", f"exec 3<>/dev/tcp/{host}/{port}")
        assert "Connection refused" in refused.stderr
    assert box.run("id -un") == "dev"


@pytest.mark.parametrize("version", stock_client.VERSIONS)
def test_connect_needs_nothing_but_ssh_and_asks_nothing(users, version):
    user = f"new-{version.replace('.', '')}"
    box = users.reserve_box(*NO_DISK, sku=SLICE, user=user, version=version)

    connect(users, box, user, version)

    assert (
        users.run("sh", "-c", f"{printed(box.printed, 'SSH Command')} id -un", user=user) == "dev\n"
    )


def test_every_printed_line_works_after_setup(users, tmp_path):
    users.set_up("fay")
    box = users.reserve_box(*NO_DISK, sku=SLICE, user="fay")

    def try_lines(output, editors):
        line = printed(output, "SSH Command")
        assert users.run("sh", "-c", f"{line} id -un", user="fay") == "dev\n"
        for editor in editors:
            open_in_editor(users, printed(output, f"{editor} Remote"), "fay")
        connect(users, box, "fay")

    try_lines(box.printed, ["VS Code", "Cursor"])
    # This writes a file, after which the client prints other lines and connects in another way.
    assert f"ssh {box.name}" in users.cli("get-ssh-config", box.id[:8], user="fay")
    try_lines(users.cli("show", box.id[:8], user="fay"), ["VS Code"])

    (tmp_path / "a").write_text("by rsync")
    users.run("rsync", "-a", tmp_path / "a", f"{box.name}:", user="fay")
    users.run("scp", f"{box.name}:a", tmp_path / "b", user="fay")
    assert (tmp_path / "b").read_text() == "by rsync"


def test_sdk_lists_runs_commands_and_moves_files_after_setup(users, tmp_path):
    sent, returned = tmp_path / "sent", tmp_path / "returned"
    sent.write_bytes(bytes(range(256)) * 8192)
    listing = "from gpu_dev import GpuDev; GpuDev().list()"
    assert users.attempt("python", "-c", listing, user="gus").returncode == 1
    users.set_up("gus")

    code = f"""
box = client.reserve(gpu_type={SLICE!r}, gpu_count=1, hours=1)
assert [found.id for found in client.list()] == [box.id]
done = box.exec("id -un; echo oops >&2; exit 3")
box.upload({str(sent)!r}, "/workspace/file")
box.download("/workspace/file", {str(returned)!r})
box.cancel()
print(repr((done.exit_code, done.stdout, done.stderr)))
"""
    output = users.sdk(code, user="gus")

    assert output.splitlines()[-1] == repr((3, "dev\n", "oops\n"))
    assert returned.read_bytes() == sent.read_bytes()


def test_submit_works_whichever_package_was_installed_last(users, tmp_path):
    users.python = tmp_path / "venv"
    laptop.install(users.python, laptop.wheel())
    users.set_up("hal")

    for name, packages in [("gpu-dev", laptop.stock_packages()), ("gpuslice", [laptop.wheel()])]:
        laptop.install(users.python, f"--reinstall-package={name}", *packages)

        done = submit(users, tmp_path / name, "hal")

        assert "Job exited with code 0" in done.stdout, done
        assert (tmp_path / name / "result").read_text() == f"trained on {SLICE}\n"
    users.wait_until_nothing_is_left()


def test_submit_says_what_it_needs_and_setup_finds_a_client_installed_apart(users, tmp_path):
    gpuslice = users.laptop().python / "bin/gpuslice"
    users.python = tmp_path / "venv"
    laptop.install(users.python, *laptop.stock_packages())

    with users.spawn(
        f"gpu-dev submit --gpu-type {GPU_TYPE} --no-persistent-disk -- true", "ida"
    ) as job:
        job.expect_exact("Add Include directive")
        job.sendline("n")
        job.expect_exact("run-gpuslice-setup-first")
        job.expect_exact("Cancelling")
        job.read()
    users.wait_until_nothing_is_left()

    users.run(gpuslice, "setup", user="ida")
    laptop.install(users.python, "--reinstall-package=gpu-dev", *laptop.stock_packages())
    assert "Job exited with code 0" in submit(users, tmp_path / "job", "ida").stdout


def test_doctor_finds_what_setup_mends_and_undo_takes_it_back(users):
    def problems():
        findings = json.loads(users.attempt("gpuslice", "doctor", "--json", user="jo").stdout)
        return {finding["check"] for finding in findings if finding["level"] != "ok"}

    users.cli("config", "show", user="jo")  # The client now writes its defaults.
    assert problems() == {"set-up", "ssh to boxes", "gpu-dev submit"}
    users.set_up("jo")
    assert problems() == set()

    key = users.laptop("jo").home / ".gpu-dev/gpuslice-gateway-key"
    stranger = (users.laptop("jo").home / ".ssh/id_ed25519.pub").read_text()
    key.write_text(f"gpuslice-gateway {stranger}")
    assert problems() == {"set-up", "ssh to boxes", "gpu-dev submit"}

    users.run("gpuslice", "setup", "--undo", user="jo")
    assert "ProxyJump" not in users.run("ssh", "-G", "gpu-dev-00000000", user="jo")
    assert (
        "Unsupported"
        in users.attempt("gpu-dev-ssh-proxy", "gpu-dev-00000000", "22", user="jo").stderr
    )
