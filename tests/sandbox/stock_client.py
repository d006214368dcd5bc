"""Runs the unmodified gpu-dev from PyPI as a sandbox user, in a scratch HOME."""

import contextlib
import json
import os
import re
from pathlib import Path

from . import SandboxError, aws, tools

VERSIONS = ("0.5.3", "0.7.16")
LATEST = VERSIONS[-1]


def program(version: str = LATEST, name: str = "gpu-dev") -> Path:
    """A program of that release. Its `python` can import the SDK."""
    if version not in VERSIONS:
        raise SandboxError(f"the sandbox has gpu-dev {' and '.join(VERSIONS)}, not {version}")
    return tools.path(f"gpu-dev-{version}") / "bin" / name


def environment(
    directory: Path, cloud: aws.Aws, user: str, *, set_up: bool = True
) -> dict[str, str]:
    """All that the client needs to act as `user`, whose GitHub name is the part before any @.

    A new user's client has the settings that `gpuslice setup` gives it or, without `set_up`, only
    its GitHub name.
    """
    if not re.fullmatch(r"\w[\w+=,.@-]{0,63}", user, re.ASCII):
        raise SandboxError(f"{user!r} is not an IAM user name: use letters, digits and +=,.@_-")
    home, github_user = directory / "homes" / user, user.partition("@")[0]
    key_file = home / "access-key.json"
    if not key_file.exists():
        config = {"github_user": github_user}
        if set_up:
            config |= {"region": aws.REGION, "environment": "gpuslice"}
        (home / ".config/gpu-dev").mkdir(parents=True, exist_ok=True)
        (home / ".config/gpu-dev/config.json").write_text(json.dumps(config))
        iam = cloud.client("iam")
        with contextlib.suppress(iam.exceptions.EntityAlreadyExistsException):
            iam.create_user(UserName=user)
        key = iam.create_access_key(UserName=user)["AccessKey"]
        variables = {
            "AWS_ACCESS_KEY_ID": key["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": key["SecretAccessKey"],
        }
        key_file.write_text(json.dumps(variables))
    terminal = ("TERM", "COLORTERM", "NO_COLOR", "LANG", "LC_ALL", "TZ", "COLUMNS", "LINES")
    return {
        **{name: os.environ[name] for name in terminal if name in os.environ},
        **cloud.environment(),
        **json.loads(key_file.read_text()),
        "HOME": str(home),
        "PATH": f"{Path(__file__).parent / 'client-bin'}:{os.environ['PATH']}",
        "SANDBOX_GITHUB_USER": github_user,
    }
