"""`gpuslice setup` and the files of a user's home. `make test-box` logs in with the result."""

import json
import subprocess
from pathlib import Path

import pytest

from sandbox import aws, fleet, stock_client, tools

CLIENT, SSH = ".config/gpu-dev/config.json", ".ssh/config"
DEFAULTS = {"github_user": "alice", "region": "us-east-2", "environment": "prod"}


class Home:
    def __init__(self, service):
        env = stock_client.environment(service.sandbox.directory, service.aws, "alice")
        self.env = {name: value for name, value in env.items() if not name.endswith("_REGION")}
        self.path, self.program = Path(env["HOME"]), service.sandbox.binary("gpuslice")
        (self.path / CLIENT).unlink()

    def write(self, name, content):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def files(self):
        found = (file for file in self.path.rglob("*") if file.is_file())
        return {str(file.relative_to(self.path)): file.read_bytes() for file in found}

    def client_settings(self):
        return json.loads((self.path / CLIENT).read_text())

    def setup(self, *options, code=0):
        command = [self.program, "setup", *options]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def ssh_options(self, host):
        command = [tools.path("ssh") / "bin/ssh", "-F", self.path / SSH, "-G", host]
        said = subprocess.check_output(command, env=self.env, stdin=subprocess.DEVNULL, text=True)
        return dict(line.split(" ", 1) for line in said.splitlines())


@pytest.fixture
def home(service):
    service.sandbox.add([fleet.node("a", "h100")])
    service.refresh()
    return Home(service)


def test_it_shows_its_changes_can_be_repeated_and_is_undone_to_the_byte(home):
    home.write(CLIENT, json.dumps(DEFAULTS, indent=2))
    home.write(SSH, "# mine\r\nHost *\r\n  User me\r\n  ProxyJump bastion\r\n")
    before = home.files()

    shown = home.setup("--dry-run")
    assert home.files() == before
    assert "+Include ~/.gpu-dev/gpuslice-sshconfig" in shown
    assert '+  "environment": "gpuslice"' in shown

    home.setup()
    after = home.files()
    assert home.client_settings() == DEFAULTS | {"environment": "gpuslice"}
    for box in ("gpu-dev-1a2b3c4d", "gpu-dev-1a2b3c4d-15"):
        options = home.ssh_options(box)
        assert (options["user"], options["proxyjump"]) == ("dev", "gpuslice-gateway")
    assert home.ssh_options("gpu-dev-server")["proxyjump"] == "bastion"

    assert "Nothing to change" in home.setup()
    assert home.files() == after

    home.setup("--undo")
    assert home.files()[SSH] == before[SSH]
    assert (home.files().keys(), home.client_settings()) == (before.keys(), DEFAULTS)


def test_undo_leaves_a_new_home_empty_and_keeps_what_its_user_has_changed_since(home):
    before = home.files()
    assert "gpu-dev config set github_user" in home.setup()
    home.setup("--undo")
    assert home.files() == before

    home.setup()
    home.write(CLIENT, json.dumps(home.client_settings() | {"region": "eu-west-1"}))
    home.write(SSH, (home.path / SSH).read_text() + "Host work\n")
    home.setup("--undo")

    assert home.client_settings() == {"region": "eu-west-1"}
    assert home.files()[SSH] == b"Host work\n"


def test_a_linked_ssh_configuration_stays_linked_and_keeps_its_mode(home):
    home.write("dotfiles/ssh", "Host work\n")
    (home.path / "dotfiles/ssh").chmod(0o640)
    (home.path / ".ssh").mkdir()
    (home.path / SSH).symlink_to("../dotfiles/ssh")

    home.setup()

    assert (home.path / SSH).is_symlink()
    assert (home.path / SSH).stat().st_mode & 0o777 == 0o640
    assert home.files()["dotfiles/ssh"].startswith(b"Include ")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_that_a_windows_editor_saved_are_kept(home, encoding):
    home.write(CLIENT, json.dumps(DEFAULTS, indent=2).replace("\n", "\r\n").encode(encoding))

    home.setup()

    assert home.client_settings() == DEFAULTS | {"environment": "gpuslice"}


def test_an_old_clients_settings_are_carried_over(home):
    home.write(".gpu-dev-config", '{"github_user": "octo"}')

    home.setup()

    assert home.client_settings()["github_user"] == "octo"


def test_settings_that_cannot_be_read_are_named_and_nothing_is_changed(home):
    home.write(CLIENT, '{"github_user": "alice",}')
    before = home.files()

    assert "config.json is not a JSON object" in home.setup(code=1)

    assert home.files() == before


def test_the_region_is_found_or_asked_for(home):
    home.write(CLIENT, json.dumps(DEFAULTS | {"region": "us-west-1", "environment": "test"}))
    before = home.files()

    refusal = home.setup("--region", "eu-west-1", code=1)
    assert "gpuslice setup --region REGION" in refusal and "eu-west-1: " in refusal
    assert home.files() == before

    home.setup()
    assert home.client_settings()["region"] == aws.REGION


def test_a_second_run_follows_the_gateway_to_a_new_address(service, home):
    home.setup()
    service.sandbox.configure({"GPUSLICE_GATEWAY": "gpu.example.invalid:443"})
    service.refresh()

    home.setup()

    gateway = home.ssh_options("gpuslice-gateway")
    assert (gateway["hostname"], gateway["port"]) == ("gpu.example.invalid", "443")
