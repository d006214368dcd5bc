"""The make targets of docs/sandbox.md, and the sample events, in a sandbox of their own."""

import json
import os
import subprocess

import pytest
import yaml

from e2e.service import Service
from sandbox import ROOT, aws, fleet
from sandbox.instance import Sandbox

SAMPLES = {file.name: json.loads(file.read_text()) for file in (ROOT / "events").glob("*.json")}


def make(*words):
    profile = f"PROFILE={os.environ.get('SANDBOX_PROFILE', 'dev')}"
    command = ["make", "--silent", "--assume-old=build", profile, *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def triggers_of(event):
    """The triggers of infra/schema that could deliver an event, and the function of each."""
    if "Records" in event:
        source = event["Records"][0]["eventSourceARN"]
        queues = aws.TRIGGERS["queues"].items()
        return {key: queue["function"] for key, queue in queues if source.endswith(aws.name(key))}
    if event["detail-type"] == "Scheduled Event":
        functions = aws.TRIGGERS["functions"].items()
        return {f"{name} schedule": name for name, function in functions if "schedule" in function}
    return {
        key: rule["function"]
        for key, rule in aws.TRIGGERS["rules"].items()
        if all(event[field] in allowed for field, allowed in rule["pattern"].items())
    }


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A sandbox from `make up`, with a fleet file as an editor on Windows would save it."""
    scratch = tmp_path_factory.mktemp("commands")
    directory, file = scratch / "state", scratch / "fleet.yaml"
    file.write_text(yaml.dump_all(fleet.default()), encoding="utf-8-sig", newline="\r\n")
    started = make("up", f"SANDBOX={directory}", f"FLEET={file}")
    assert started.returncode == 0, started.stderr
    sandbox = Sandbox(directory)
    yield directory
    assert make("down", f"SANDBOX={directory}").returncode == 0
    assert sandbox.processes.running() == []


def test_there_is_a_sample_for_every_trigger():
    covered = {trigger for event in SAMPLES.values() for trigger in triggers_of(event)}

    assert covered >= {*aws.TRIGGERS["queues"], *aws.TRIGGERS["rules"], "mig-reconciler schedule"}


@pytest.mark.parametrize("sample", sorted(SAMPLES))
def test_every_sample_runs(directory, sample):
    functions = set(triggers_of(SAMPLES[sample]).values())
    assert functions

    for function in functions:
        done = make("invoke", f"SANDBOX={directory}", f"FN={function}", f"EVENT=events/{sample}")
        assert done.returncode == 0, done.stdout + done.stderr
        json.loads(done.stdout)


def test_invoke_fails_if_the_function_does(directory, tmp_path):
    event = tmp_path / "event.json"
    event.write_text('{"Records": 7}')

    done = make("invoke", f"SANDBOX={directory}", "FN=reservation-processor", f"EVENT={event}")

    assert done.returncode != 0
    assert "reservation-processor failed" in done.stderr


def test_the_env_file_runs_the_client_without_touching_the_users_home(directory, tmp_path):
    script = f". {directory}/env && gpu-dev reserve --no-interactive -t t4 -g 1 -h 1"
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "AWS_PROFILE": "the-users-own",
        "SANDBOX_USER": "erin",
    }

    subprocess.run(script, shell=True, env=env, stdin=subprocess.DEVNULL, check=True, timeout=180)

    rows = Service(Sandbox(directory)).scan("reservations")
    assert [row["status"] for row in rows if row["user_id"] == "erin"] == ["active"]
    assert list(tmp_path.iterdir()) == []


def test_up_refuses_a_directory_that_is_in_use_or_not_a_sandbox(directory, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    (tmp_path / "sandbox.json").write_text("{}")  # another program's

    assert "make down" in make("up", f"SANDBOX={directory}").stderr
    assert "holds other files" in make("up", f"SANDBOX={tmp_path}").stderr

    assert (tmp_path / "thesis.tex").exists()
    assert Sandbox(directory).kube.is_serving()


def test_the_demo_runs_to_its_end():
    done = make("demo")

    assert done.returncode == 0, done.stdout + done.stderr
    assert "Done." in done.stdout
