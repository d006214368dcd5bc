"""What the operator's command does with no AWS and no cluster."""

import os
import socket
import subprocess

import pytest
import yaml

from sandbox import aws


@pytest.fixture
def offline(sandbox, tmp_path):
    """Runs the command with no settings, and fails the test if it calls AWS's endpoint."""
    with socket.create_server(("127.0.0.1", 0)) as endpoint:
        bare = {
            "HOME": str(tmp_path),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{endpoint.getsockname()[1]}",
        }

        def run(*args, stdout=subprocess.PIPE, **variables):
            command = [sandbox.binary("gpuslice"), *args]
            return subprocess.run(
                command,
                env=bare | variables,
                cwd=tmp_path,
                stdout=stdout,
                stderr=subprocess.PIPE,
                text=True,
            )

        yield run
        endpoint.setblocking(False)
        with pytest.raises(BlockingIOError):
            endpoint.accept()


@pytest.mark.parametrize("args", ["--help", "catalog check", "settings check", "completions bash"])
def test_some_commands_need_no_deployment_and_survive_a_closed_pipe(offline, args):
    reader, writer = os.pipe()
    os.close(reader)

    signed_in = {**aws.FAKE_CREDENTIALS, "AWS_REGION": aws.REGION}
    done, unread = offline(*args.split(), **signed_in), offline(*args.split(), stdout=writer)

    assert (done.returncode, done.stderr, bool(done.stdout)) == (0, "", True)
    assert (unread.returncode, unread.stderr) == (0, "")


@pytest.mark.parametrize(
    ("args", "variables", "cause"),
    [
        ("fleet", {}, "set AWS_REGION"),
        ("queue", {"AWS_REGION": aws.REGION}, "cannot sign in to AWS"),
        ("settings check", {"GPUSLICE_GRACE_SECONDS": "soon"}, "GPUSLICE_GRACE_SECONDS"),
        ("settings check", {"GPUSLICE_POD_OVERLAY": "absent.yaml"}, "absent.yaml"),
        ("catalog check absent.yaml", {}, "absent.yaml"),
        ("adopt --snapshots absent.json", {}, "describe-snapshots"),
    ],
)
def test_what_is_missing_is_named(offline, args, variables, cause):
    done = offline(*args.split(), **variables)

    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr


def test_layout_files_are_checked_and_imported(offline, tmp_path):
    entry = {"devices": "all", "mig-enabled": True, "mig-devices": {"3g.40gb": 2}}
    config = {"version": "v1", "mig-configs": {"halves": [entry]}}
    (tmp_path / "parted.yaml").write_text(yaml.safe_dump(config))

    imported = offline("layout", "import", "parted.yaml", "--group", "h100-cr0").stdout
    (tmp_path / "good.yaml").write_text(imported)
    overfull = yaml.safe_load(imported)
    overfull["layouts"]["halves"][0]["slices"]["1g.10gb"] = 1
    (tmp_path / "bad.yaml").write_text(yaml.safe_dump(overfull))

    assert "group h100-cr0: halves" in offline("layout", "check", "good.yaml").stdout
    assert "9 memory slices of 8" in offline("layout", "plan", "bad.yaml").stderr
