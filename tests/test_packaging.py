"""The members and the bundle describe the same software, and each way of installing it works outside the checkout."""

import collections
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
BUNDLE = tomllib.loads((ROOT / "pyproject.toml").read_text())
MEMBERS = {
    path.parent.name: tomllib.loads(path.read_text())["project"]
    for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
LOW_LAYERS = "platform", "signature", "registry", "selection"


def shipped_files(member):
    src = ROOT / "packages" / member / "src"
    files = (path for path in src.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(src).as_posix() for path in files}


def third_party(requirements):
    return {
        requirement for requirement in map(Requirement, requirements) if not requirement.name.startswith("tskernel")
    }


def test_no_two_members_own_one_path():
    owners = collections.defaultdict(list)
    for member in MEMBERS:
        for path in shipped_files(member):
            owners[path].append(member)
    assert not {path: members for path, members in owners.items() if len(members) > 1}
    assert owners["tokenspeed_kernel/__init__.py"] == ["ops"]
    assert "tokenspeed_kernel/providers/__init__.py" not in owners


def test_the_bundle_is_built_from_every_member():
    wheel = BUNDLE["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert set(wheel["packages"]) == {f"packages/{member}/src/tokenspeed_kernel" for member in MEMBERS}
    assert set(wheel["dev-mode-dirs"]) == {f"packages/{member}/src" for member in MEMBERS}


def test_the_bundle_has_the_members_dependencies():
    wanted = third_party(text for project in MEMBERS.values() for text in project["dependencies"])
    assert set(map(Requirement, BUNDLE["project"]["dependencies"])) == wanted
    assert {project["requires-python"] for project in MEMBERS.values()} == {BUNDLE["project"]["requires-python"]}


def test_the_bundle_has_the_members_extras():
    wanted = collections.defaultdict(set)
    for project in MEMBERS.values():
        for extra, requirements in project.get("optional-dependencies", {}).items():
            wanted[extra] |= third_party(requirements)
    extras = BUNDLE["project"]["optional-dependencies"]
    assert {extra: set(map(Requirement, requirements)) for extra, requirements in extras.items()} == wanted


def test_the_bundle_has_the_members_scripts():
    wanted = {name: target for project in MEMBERS.values() for name, target in project.get("scripts", {}).items()}
    assert BUNDLE["project"]["scripts"] == wanted


@pytest.mark.parametrize("member", MEMBERS)
def test_bounds_on_siblings_are_closed_and_admit_their_versions(member):
    versions = {project["name"]: project["version"] for project in MEMBERS.values()}
    for requirement in map(Requirement, MEMBERS[member]["dependencies"]):
        if requirement.name in versions:
            assert versions[requirement.name] in requirement.specifier
            assert {bound.operator for bound in requirement.specifier} == {">=", "<"}
    assert MEMBERS[member]["name"] == f"tskernel-{member}"


def run(*command, cwd, check=True):
    """Runs with nothing of the test process's Python path, repository or Triton set-up."""
    hidden = ("PYTHONPATH", "VIRTUAL_ENV", "TRITON_INTERPRET", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


class Environment:
    """A new, empty virtual environment."""

    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "venv" / "bin"
        run("uv", "venv", "--python", sys.executable, "venv", cwd=folder)

    def install(self, *arguments, check=True):
        return run("uv", "pip", "install", "--python", self.bin / "python", *arguments, cwd=self.folder, check=check)

    def run(self, program, *arguments):
        return run(self.bin / program, *arguments, cwd=self.folder).stdout

    def borrow(self, requirements):
        """Links these distributions and their dependencies in from the running environment: torch is 3 GB."""
        borrowed = self.folder / "borrowed"
        borrowed.mkdir()
        for distribution in installed_closure(requirements):
            for name in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
                if not (borrowed / name).is_symlink():
                    (borrowed / name).symlink_to(distribution.locate_file(name))
        (site,) = self.folder.glob("venv/lib/*/site-packages")
        (site / "borrowed.pth").write_text(f"{borrowed}\n")


def installed_closure(requirements):
    found, pending = {}, [(Requirement(text), "") for text in requirements]
    while pending:
        requirement, parent_extra = pending.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": parent_extra}):
            continue
        for extra in ("", *requirement.extras):
            key = canonicalize_name(requirement.name), extra
            if key not in found:
                found[key] = importlib.metadata.distribution(requirement.name)
                pending += [(Requirement(text), extra) for text in found[key].requires or ()]
    return [distribution for (_, extra), distribution in found.items() if not extra]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A scratch git repository that holds the working tree as it is now."""
    if not shutil.which("uv") or run("uv", "--version", cwd=ROOT, check=False).returncode:
        pytest.skip("needs uv")
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a checkout")
    probe = Environment(tmp_path_factory.mktemp("probe")).install("--dry-run", "--refresh", "hatchling", check=False)
    if probe.returncode:
        pytest.skip(f"needs a package index: {probe.stderr.strip().splitlines()[-1]}")

    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    run("git", "init", cwd=copy)
    run("git", "add", "--all", cwd=copy)
    run("git", *author, "commit", "--no-verify", "--message", "Working tree", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheels(repository, tmp_path_factory):
    """The wheel of each member by its folder's name, and that of the bundle as "bundle"."""
    built = {}
    for name, source in {"bundle": ".", **{member: f"packages/{member}" for member in MEMBERS}}.items():
        folder = tmp_path_factory.mktemp("wheel")
        run("uv", "build", "--wheel", "--python", sys.executable, "--out-dir", folder, source, cwd=repository)
        (built[name],) = folder.glob("*.whl")
    return built


def test_the_bundle_wheel_holds_exactly_the_members_wheels(wheels):
    contents = {}
    for name, wheel in wheels.items():
        with zipfile.ZipFile(wheel) as archive:
            contents[name] = {path for path in archive.namelist() if ".dist-info/" not in path}
    assert contents.pop("bundle") == set().union(*contents.values())
    for member in (*LOW_LAYERS, "numerics"):
        assert f"tokenspeed_kernel/{member}/py.typed" in contents[member]


WITHOUT_TORCH = """
import importlib.util, json, pathlib
from tokenspeed_kernel.platform import CapabilityRequirement, builtin_platform, current_platform
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.registry import load_builtin_kernels, register_kernel
from tokenspeed_kernel.selection import explain_selection, load_config_overrides, select_kernel
from tokenspeed_kernel.signature import format_signature

load_builtin_kernels()
discover_plugins()
signature, h100 = format_signature(), builtin_platform("h100")
nvidia = CapabilityRequirement(vendors={"nvidia"})
register_kernel("toy", "op", name="anywhere", solution="plain", signatures={signature}, priority=4)(lambda: "slow")
register_kernel("toy", "op", name="tuned", solution="cuda", signatures={signature}, capability=nvidia)(lambda: "fast")

seen = {"torch": importlib.util.find_spec("torch") is not None, "vendor": current_platform().vendor}
seen["h100"] = select_kernel("toy", "op", signature, platform=h100)()
seen["here"] = select_kernel("toy", "op", signature)()
seen["why"] = explain_selection("toy", "op", signature)
pathlib.Path("overrides.yaml").write_text("overrides:\\n  toy.op: anywhere\\n")
load_config_overrides("overrides.yaml")
seen["overridden"] = select_kernel("toy", "op", signature, platform=h100)()
print(json.dumps(seen))
"""


def test_the_low_layers_install_and_work_without_torch(wheels, tmp_path):
    environment = Environment(tmp_path)
    environment.install(*(wheels[member] for member in LOW_LAYERS))
    seen = json.loads(environment.run("python", "-c", WITHOUT_TORCH))
    assert "vendor mismatch" in seen.pop("why")
    assert seen == {"torch": False, "vendor": "cpu", "h100": "fast", "here": "slow", "overridden": "slow"}


@pytest.mark.parametrize("source", ["bundle wheel", "git URL", "member wheels"])
def test_bench_runs_when_installed_outside_the_checkout(source, repository, wheels, tmp_path):
    environment = Environment(tmp_path)
    targets = {
        "bundle wheel": [wheels["bundle"]],
        "git URL": [f"git+{repository.as_uri()}"],
        "member wheels": [wheels[member] for member in MEMBERS],
    }
    environment.install("--no-deps", *targets[source])
    environment.borrow(BUNDLE["project"]["dependencies"])

    folders = environment.run("python", "-c", "import tokenspeed_kernel as t; print(*t.__path__, sep='\\n')")
    assert all(Path(folder).is_relative_to(tmp_path) for folder in folders.splitlines())
    shape = '{"M": 4, "N": 128, "K": 128}'
    results = json.loads(environment.run("tskernel", "bench", "--op", "gemm.mm", "--shapes", shape, "--json"))
    assert results
    assert all(result["numerics_passed"] and result["median_latency_us"] > 0 for result in results)


ONE_VENDOR = """
import json, tokenspeed_kernel as tk
from tokenspeed_kernel.platform import Platform, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry

plans = {}
for name, rounding in ("b200", "input"), ("mi355x", "fp8"):
    Platform.override(builtin_platform(name))
    plans[name] = tk.moe_plan("mxfp4", activation="swiglu", internal_activation_dtype=rounding)["solution"]
print(json.dumps([plans, sorted({spec.solution for spec in KernelRegistry.get().list_kernels()})]))
"""


@pytest.mark.parametrize(
    ("vendor", "plans", "solutions"),
    [
        ("nvidia", {"b200": "flashinfer", "mi355x": "triton"}, ["deep_gemm", "flashinfer", "gluon", "torch", "triton"]),
        ("amd", {"b200": "triton", "mi355x": "gluon"}, ["aiter", "gluon", "torch", "triton"]),
    ],
)
def test_one_vendors_layers_install_without_the_others(vendor, plans, solutions, wheels, tmp_path):
    environment = Environment(tmp_path)
    environment.install("--no-deps", *(wheels[member] for member in (*LOW_LAYERS, "ops", f"kernels-{vendor}")))
    environment.borrow(BUNDLE["project"]["dependencies"])
    assert json.loads(environment.run("python", "-W", "error::UserWarning", "-c", ONE_VENDOR)) == [plans, solutions]


WITH_THE_PLUGIN = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import torch, tokenspeed_kernel as tk
from tokenspeed_kernel.cli import main
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.profiling import shape_capture

assert [plugin.kernel_names for plugin in discover_plugins()] == [("acme_silu_and_mul",)]
x = torch.randn(3, 64).bfloat16()
with shape_capture("shapes.json"):
    torch.testing.assert_close(tk.silu_and_mul(x), torch.nn.functional.silu(x[:, :32]) * x[:, 32:])
assert "acme_silu_and_mul" in open("shapes.json").read()
assert main(["verify", "acme_silu_and_mul", "--platform", "cpu"]) == 0
assert main(["compile", "acme_silu_and_mul", "--target", "gfx950", "--jobs", "1"]) == 0
"""


def test_the_example_plugin_installs_is_selected_and_passes_its_checks(repository, wheels, tmp_path):
    pytest.importorskip("triton")
    environment = Environment(tmp_path)
    environment.install("--no-deps", wheels["bundle"], repository / "examples" / "plugin")
    environment.borrow(BUNDLE["project"]["dependencies"])
    assert "gfx950: 1 kernel, 0 failed" in environment.run("python", "-c", WITH_THE_PLUGIN)


def test_the_lock_filter_keeps_versions_and_drops_addresses(tmp_path):
    if not all(map(shutil.which, ("git", "bash", "awk"))):
        pytest.skip("needs git, bash and awk")
    kept = '[[package]]\nname = "attrs"\nversion = "26.1.0"\nsource = {{ registry = "https://{}/simple" }}\n'
    dropped = (
        'sdist = { url = "https://mirror.example/attrs.tar.gz" }\n'
        'wheels = [\n    { url = "https://mirror.example/attrs.whl" },\n]\n'
        '[package.metadata]\nrequires-dist = [{ name = "six" }]\n\n'
    )
    (tmp_path / "uv.lock").write_text(2 * (kept.format("mirror.example") + dropped))
    run("git", "init", cwd=tmp_path)
    run("bash", ROOT / "scripts" / "lock-filter", cwd=tmp_path)
    run("git", "add", "uv.lock", cwd=tmp_path)
    assert run("git", "show", ":uv.lock", cwd=tmp_path).stdout == 2 * kept.format("index.invalid")
