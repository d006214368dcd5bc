"""A wrong variables file is refused, with its remedy, before anything is packaged or changed."""

import subprocess
import sys

import pytest

from sandbox import ROOT

EXAMPLE = (ROOT / "infra/examples/new-cluster.tfvars").read_text()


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
        ("region ", 'catalog_file = "absent.yaml"\nregion ', "absent.yaml, which is not there"),
    ],
)
def test_a_mistake_is_named(tmp_path, right, wrong, remedy):
    assert right in EXAMPLE
    (tmp_path / "team.tfvars").write_text(EXAMPLE.replace(right, wrong, 1))

    done = subprocess.run(
        [sys.executable, ROOT / "infra/manage.py", "--vars", tmp_path / "team.tfvars", "package"],
        capture_output=True,
        text=True,
    )

    assert done.returncode == 1
    assert remedy in " ".join(done.stderr.split())
    assert "zips" not in done.stdout
