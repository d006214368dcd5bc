"""A wrong variables file is refused, with its remedy, before anything is packaged or changed."""

import subprocess
import sys

import pytest

from sandbox import ROOT

EXAMPLE = (ROOT / "infra/examples/new-cluster.tfvars").read_text()


def refusal(file, text):
    file.write_text(text)
    command = [sys.executable, ROOT / "infra/manage.py", "--vars", file, "package"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "zips" not in done.stdout
    return " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("right", "wrong", "remedy"),
    [
        ("alarm_emails", "alarm_email", 'variable named "alarm_email"'),
        ("on_demand_slicing", "ondemand_slicing", "A group's fields are"),
        (
            "new_cluster  = {",
            'new_cluster = { api_cidr = ["10.0.0.0/8"],',
            "new_cluster's fields are",
        ),
        ("203.0.113.0/24", "203.0.113.7", "One address ends in /32"),
        ('"ml-engineer"', '"arn:aws:iam::1:role/ml-engineer"', "by name, not by ARN"),
        ("region ", 'import_existing = ["disks"]\nfunction_prefix = "x"\nregion ', "Set paused"),
        ("region ", 'settings = { GPUSLICE_GRACE_SECONDS = "1m" }\nregion ', "number of seconds"),
        ("region ", 'settings = { GPUSLICE_GPU_LIMIT = "*=8" }\nregion ', "LIMIT: it is misspelt"),
        ("region ", 'settings = { GPUSLICE_IMAGE = "mine" }\nregion ', "other variables decide"),
        ("region ", "gateway = { private = true }\nregion ", "gateway's fields are"),
        ("region ", 'gateway = { hostname = "gpu.example.com:22" }\nregion ', "no scheme or port"),
        ("region ", "gateway = { port = 70000 }\nregion ", "from 1 to 65535"),
        ("region ", 'catalog_file = "absent.yaml"\nregion ', "absent.yaml, which is not there"),
    ],
)
def test_a_mistake_is_named(tmp_path, right, wrong, remedy):
    assert right in EXAMPLE

    assert remedy in refusal(tmp_path / "team.tfvars", EXAMPLE.replace(right, wrong, 1))


def test_a_name_that_could_share_its_state_with_another_is_refused(tmp_path):
    assert "end in .tfvars" in refusal(tmp_path / "team.tfvars.staging", EXAMPLE)
