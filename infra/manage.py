"""Checks, packages and deploys gpuslice with pinned tools. The Makefile's targets call this.

A deployment is a variables file. Its state is kept beside it, so that two never share one.
Standard library only: this runs on the system's Python 3.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import boxes_at_risk
import gateway_image
import toolchain

INFRA = Path(__file__).resolve().parent
ROOT = INFRA.parent
TARGET_DIR = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
PACKAGE_DIR = TARGET_DIR / "lambda"
WHEEL_DIR = TARGET_DIR / "wheels"
FUNCTIONS = list(json.loads((INFRA / "schema/triggers.json").read_text())["functions"])
GATEWAY = "gpuslice-gateway"
TOOLS = {
    "opentofu": [
        "conda",
        "opentofu=1.11.5",
        "tflint=0.62.1",
        "terraform-provider-aws=6.46.0",
        "terraform-provider-kubernetes=3.1.0",
        "terraform-provider-helm=3.1.2",
        "terraform-provider-tls=4.3.0",
    ],
    "cargo-lambda": ["pip", "cargo-lambda==1.9.2", "ziglang==0.17.1"],
    "maturin": ["pip", "maturin==1.17.3", "ziglang==0.17.1"],
    "glibc": ["conda", "sysroot_linux-64=2.34"],
    "awscli": ["pip", "awscli==1.46.2"],
}
# New roles and access entries take some seconds to work.
FIRST_CALL_ATTEMPTS = 6
FIRST_CALL_PAUSE_SECONDS = 10


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    # Ctrl-C reaches the child too. Python would then kill it, and OpenTofu must save its state.
    handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        subprocess.run(command, check=True, cwd=cwd)
    finally:
        signal.signal(signal.SIGINT, handler)


def output_of(*command: str | Path, cwd: Path = ROOT) -> str:
    return subprocess.run(command, check=True, cwd=cwd, stdout=subprocess.PIPE, text=True).stdout


def use(tools: str) -> Path:
    """Installs a set of tools if need be, and puts it first on PATH."""
    installer, *specs = TOOLS[tools]
    prefix = (toolchain.conda if installer == "conda" else toolchain.pip)(tools, specs)
    os.environ["PATH"] = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return prefix


def init_tofu(scratch: Path, *options: str) -> None:
    prefix = use("opentofu")
    # conda-forge files providers under Terraform's registry. OpenTofu looks under its own, and
    # does not follow a symbolic link there.
    providers = prefix / "plugins/registry.opentofu.org"
    if not providers.exists():
        partial = Path(tempfile.mkdtemp(dir=prefix)) / "providers"
        shutil.copytree(prefix / "plugins/registry.terraform.io", partial, copy_function=os.link)
        partial.rename(providers)
    os.environ["TF_DATA_DIR"] = str(scratch / "tofu")
    output_of("tofu", "init", "-upgrade", f"-plugin-dir={providers.parent}", *options, cwd=INFRA)


class Deployment:
    def __init__(self, variables_file: Path, scratch: Path) -> None:
        self.file = variables_file.expanduser().resolve()
        self.scratch = scratch
        if not self.file.is_file():
            sys.exit(f"There is no variables file {self.file}. Copy one from infra/examples.")
        self.state = self.file.with_suffix(".tfstate")
        # team.prod and team.test would have one state, and each would undo the other's deploy.
        if not self.file.name.endswith((".tfvars", ".tfvars.json")):
            sys.exit(
                f"The name of {self.file} must end in .tfvars. Rename it and, if it has been "
                f"deployed, give {self.state.name} the same new stem."
            )
        self.variables = self._read_variables()
        self.catalog = self._named_file("catalog_file")
        self.pod_overlay = self._named_file("pod_overlay_file")

    def _read_variables(self) -> dict[str, Any]:
        """Has OpenTofu check the file, without providers and so without credentials."""
        use("opentofu")
        module = self.scratch / "variables"
        module.mkdir()
        shutil.copy(INFRA / "variables.tf", module)
        options = ["-input=false", "-no-color", f"-var-file={self.file}", "-out=plan"]
        said = output_of("tofu", "plan", *options, cwd=module)
        if "undeclared variable" in said:  # To OpenTofu, a misspelt name is only a warning.
            sys.exit(f"{said[said.index('Warning') :]}\nCorrect the name: see infra/variables.tf.")
        plan = json.loads(output_of("tofu", "show", "-json", "plan", cwd=module))
        return {name: variable["value"] for name, variable in plan["variables"].items()}

    def _named_file(self, variable: str) -> Path | None:
        if self.variables[variable] is None:
            return None
        file: Path = self.file.parent / self.variables[variable]
        if not file.is_file():
            sys.exit(f"{variable} names {file}, which is not there.")
        return file

    def check_settings(self) -> None:
        """No function would start with a bad setting, catalog or overlay."""
        files = {"GPUSLICE_CATALOG": self.catalog, "GPUSLICE_POD_OVERLAY": self.pod_overlay}
        settings = {**files, **self.variables["settings"]}
        given = {name: str(value) for name, value in settings.items() if value is not None}
        if given:
            run("make", "--no-print-directory", "build", "PROFILE=dev")
            check = [str(TARGET_DIR / "debug/gpuslice"), "settings", "check"]
            subprocess.run(check, check=True, env={"GPUSLICE_IMAGE": "not-pushed-yet", **given})

    def open(self) -> None:
        """Points every later `tofu` command at this deployment."""
        use("awscli")
        os.environ.update(TF_VAR_state_file=str(self.state), TF_VAR_package_dir=str(PACKAGE_DIR))
        files = {"catalog_file": self.catalog, "pod_overlay_file": self.pod_overlay}
        options = [f"-var-file={self.file}"]
        options += [f"-var={name}={file}" for name, file in files.items() if file]
        for command in ["plan", "apply", "destroy", "import", "refresh", "console"]:
            os.environ[f"TF_CLI_ARGS_{command}"] = shlex.join(options)
        init_tofu(self.scratch)

    def output(self, name: str) -> Any:
        outputs = json.loads(output_of("tofu", "output", "-json", cwd=INFRA))
        if name not in outputs:
            sys.exit(f"{self.file.name} has not been deployed. Run `make deploy` first.")
        return outputs[name]["value"]


def check(scratch: Path) -> None:
    init_tofu(scratch, "-backend=false")
    run("tofu", "fmt", "-check", "-diff", "-recursive", cwd=INFRA)
    run("tofu", "validate", cwd=INFRA)
    run("tflint", "--recursive", cwd=INFRA)
    run("tofu", "test", cwd=INFRA)
    for example in sorted((INFRA / "examples").glob("*.tfvars")):
        print(f"Planning {example.name}", flush=True)
        run("tofu", "test", "-test-directory=tests/examples", f"-var-file={example}", cwd=INFRA)


def package(deployment: Deployment | None, scratch: Path) -> None:
    # Under plain names, since --include splits at colons and commas.
    catalog, pod_overlay = scratch / "catalog.yaml", scratch / "pod-overlay.yaml"
    shutil.copyfile(ROOT / "shared/core/catalog.yaml", catalog)
    pod_overlay.write_text("{}\n")
    if deployment:
        deployment.check_settings()
        for own, shipped in [(deployment.catalog, catalog), (deployment.pod_overlay, pod_overlay)]:
            if own:
                shutil.copyfile(own, shipped)
    includes = [f"--include={file.name}:{file}" for file in (catalog, pod_overlay)]
    build_for_aws(FUNCTIONS, "--output-format=zip", f"--lambda-dir={PACKAGE_DIR}", *includes)
    package_gateway(scratch)
    print(f"The zips and the gateway's image are in {PACKAGE_DIR}", flush=True)


def build_for_aws(programs: list[str], *options: str) -> None:
    use("cargo-lambda")
    run(
        *["cargo", "lambda", "build", "--release", "--x86-64", *options],
        "--disable-optimizations",  # Cargo.toml has the profile.
        *["--workspace", *(f"--bin={program}" for program in programs)],
    )


def package_gateway(scratch: Path) -> None:
    """It is no function, but building it as one shares their compiled libraries."""
    build_for_aws([GATEWAY], f"--lambda-dir={scratch}")
    glibc = use("glibc") / "x86_64-conda-linux-gnu/sysroot/lib64"
    gateway_image.write_layout(scratch / GATEWAY / "bootstrap", glibc, PACKAGE_DIR / "gateway")


def package_wheel(folder: Path) -> None:
    """Zig links it against an old glibc. Its own folder keeps that from undoing other builds."""
    use("maturin")
    shutil.rmtree(folder, ignore_errors=True)
    places = [f"--target-dir={TARGET_DIR / 'maturin'}", f"--out={folder}"]
    run("maturin", "build", "--release", "--zig", *places, cwd=ROOT / "cli")


def apply(plan_file: Path, approved: bool) -> None:
    run("tofu", "plan", "-input=false", f"-out={plan_file}", cwd=INFRA)
    plan = json.loads(output_of("tofu", "show", "-json", plan_file, cwd=INFRA))
    refuse_to_end_boxes(plan)
    if not approved:
        print("Type yes to apply this plan and ship the code: ", end="", flush=True)
        if sys.stdin.readline().strip() != "yes":
            sys.exit("Nothing was changed.")
        refuse_to_end_boxes(plan)  # One may have started while the plan was being read.
    run("tofu", "apply", "-input=false", plan_file, cwd=INFRA)


def refuse_to_end_boxes(plan: dict[str, Any]) -> None:
    if boxes := boxes_at_risk.find(plan):
        listed = "".join(f"  {box}\n" for box in boxes)
        sys.exit(
            f"Nothing was changed. This plan removes or renames groups that have boxes:\n{listed}"
            "Keep each such group, with size = 0 and no max_size, until its nodes have retired."
        )


def deploy(deployment: Deployment, approved: bool) -> None:
    package(deployment, deployment.scratch)
    deployment.open()
    apply(deployment.scratch / "plan", approved)
    region = f"--region={deployment.variables['region']}"
    names = deployment.output("functions")
    for function in FUNCTIONS:
        location = [f"--lambda-dir={PACKAGE_DIR}", f"--binary-name={function}"]
        run("cargo", "lambda", "deploy", region, "--retry-attempts=5", *location, names[function])
    if deployment.variables["paused"]:
        print("Deployed, and paused.")
    else:
        refresh_availability(names["availability-updater"], region, deployment.scratch / "reply")
        print("Deployed. The functions can read the cluster and write to the tables.")


def refresh_availability(function: str, region: str, reply: Path) -> None:
    """Proves the new code and its settings, and leaves `gpu-dev avail` something to show."""
    name = f"--function-name={function}"
    run("aws", "lambda", "wait", "function-updated-v2", region, name)
    for attempt in range(FIRST_CALL_ATTEMPTS):
        time.sleep(FIRST_CALL_PAUSE_SECONDS if attempt else 0)
        result = output_of("aws", "lambda", "invoke", region, name, "--output=json", reply)
        if "FunctionError" not in json.loads(result):
            return
    sys.exit(f"Deployed, but {function} fails: {reply.read_text()}")


def push_image(deployment: Deployment) -> None:
    if not shutil.which("docker"):
        sys.exit("`make image` needs Docker with buildx. Or set `image` to one that you have.")
    deployment.open()
    image = deployment.output("image")
    region = f"--region={deployment.variables['region']}"
    password = output_of("aws", "ecr", "get-login-password", region)
    login = ["docker", "login", "--username=AWS", "--password-stdin", image["name"].split("/")[0]]
    subprocess.run(login, check=True, input=password, text=True)
    options = [f"--platform={','.join(image['platforms'])}", f"--tag={image['name']}", "--push"]
    run("docker", "buildx", "build", *options, ROOT / "image")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vars", type=Path, help="the deployment's variables file")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("tools", help="install the tools, which is otherwise done on first use")
    commands.add_parser("check", help="fmt, validate, tflint and tests")
    commands.add_parser("package", help="build the zips and the gateway's image")
    commands.add_parser("gateway", help="build only the gateway's image")
    commands.add_parser("wheel", help="build the wheel of the gpuslice command")
    commands.add_parser("compile", help="only compile all of those, so that they are quick later")
    deploying = commands.add_parser("deploy", help="package, apply and ship the zips")
    deploying.add_argument("--yes", action="store_true", help="do not ask before applying")
    commands.add_parser("image", help="build and push the default dev image")
    tofu = commands.add_parser("tofu", help="run any OpenTofu command on the deployment")
    tofu.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="gpuslice-") as folder:
        scratch = Path(folder)
        deployment = Deployment(args.vars, scratch) if args.vars else None
        if args.command == "tools":
            for tools in TOOLS:
                use(tools)
        elif args.command == "check":
            check(scratch)
        elif args.command == "package":
            package(deployment, scratch)
        elif args.command == "gateway":
            package_gateway(scratch)
        elif args.command == "wheel":
            package_wheel(WHEEL_DIR)
        elif args.command == "compile":
            package_wheel(scratch / "wheels")
            for programs in ([GATEWAY], FUNCTIONS):
                build_for_aws(programs, f"--lambda-dir={scratch}")
        elif deployment is None:
            sys.exit("Name your variables file, as in VARS=team.tfvars. See infra/examples.")
        elif args.command == "deploy":
            deploy(deployment, args.yes)
        elif args.command == "image":
            push_image(deployment)
        else:
            deployment.open()
            run("tofu", *args.arguments, cwd=INFRA)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:  # It has said why.
        sys.exit(failure.returncode)
    except KeyboardInterrupt:
        sys.exit(130)
