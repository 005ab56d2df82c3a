"""What a user installs: a wheel or a git URL, outside the checkout. Nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers import GOLDEN

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--no-cache-dir"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]
# Each process that needs torch takes seconds, so the commands that do share this one.
MAIN_JOB = """
import importlib.util, json, shlex, sys
import torch, nanprobe
from click.testing import CliRunner
from nanprobe.cli import main

assert nanprobe.__file__.startswith(sys.prefix), nanprobe.__file__
assert not any(map(importlib.util.find_spec, ("vllm", "triton", "rig", "tests")))
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
with torch.no_grad(), nanprobe.attach(model, "incidents"):
    model(torch.ones(4, 8))
    model[1].weight[2, 3] = torch.nan
    model(torch.ones(4, 8))
printed = {}
for command in sys.argv[1:]:
    result = CliRunner().invoke(main, shlex.split(command), "!!!!!!!!", catch_exceptions=False)
    assert result.exit_code == 0, (command, result.output)
    printed[command] = result.stdout
print(json.dumps(printed))
"""


def run(*command, cwd=None):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it would be committed, so that no build leaves files in the real one."""
    folder = tmp_path_factory.mktemp("repository")
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=ignored, dirs_exist_ok=True)
    shutil.copy(ROOT / ".gitignore", folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    [path] = folder.iterdir()
    return path


def install(source, wheel, folder):
    """A new environment with links to the declared dependencies, and nothing else from this one."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    [info] = (each for each in zipfile.Path(wheel).iterdir() if each.name.endswith(".dist-info"))
    for distribution in dependencies([*metadata.PathDistribution(info).requires, "setuptools"]):
        tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        for top in tops - set(os.listdir(packages)):  # noqa: PTH208
            (packages / top).symlink_to(distribution.locate_file(top))
    run(*PIP, "--python", folder / "bin" / "python", "install", "--no-compile", *OFFLINE, source)
    return folder / "bin"


def dependencies(requirements):
    """With theirs in turn, but without Triton, which torch has on Linux alone."""
    waiting, seen = [(text, "") for text in requirements], set()
    while waiting:
        text, extra = waiting.pop()
        requirement = Requirement(text)
        is_needed = not requirement.marker or requirement.marker.evaluate({"extra": extra})
        if is_needed and requirement.name != "triton" and text not in seen:
            seen.add(text)
            yield (distribution := metadata.distribution(requirement.name))
            extras = ["", *requirement.extras]
            waiting += [(each, extra) for each in distribution.requires or () for extra in extras]


def test_the_wheel_holds_the_whole_package_and_no_more(wheel, repository):
    names = zipfile.ZipFile(wheel).namelist()
    package = {name for name in names if ".dist-info/" not in name}
    assert package == {*run("git", "ls-files", "nanprobe", cwd=repository).split(), "nanprobe.pth"}
    assert any(name.endswith("/LICENSE") for name in names)


def test_installing_beside_vllm_changes_none_of_its_packages(wheel):
    assert metadata.version("vllm") == "0.35.0"
    plan = run(*PIP, "install", "--no-index", "--dry-run", "--report", "-", f"{wheel}[vllm]")
    assert {each["metadata"]["name"] for each in json.loads(plan)["install"]} <= {"nanprobe"}


def main_job(scripts, folder, *commands):
    """Attaches, fails and runs the commands. Returns what each printed."""
    commands = ["replay incidents --json", "report incidents -o report.html", *commands]
    printed = json.loads(run(scripts / "python", "-c", MAIN_JOB, *commands, cwd=folder))
    shown = json.loads(run(scripts / "nanprobe", "show", "incidents", "--json", cwd=folder))
    assert (shown["origin"]["site"], shown["cause"]) == ("1", "bad_weight")
    assert json.loads(printed["replay incidents --json"])["reference"] == "non_finite"
    assert "bad weight" in (folder / "report.html").read_text()
    return {key.removesuffix(" --json"): json.loads(printed[key]) for key in commands[2:]}


def test_a_git_url_runs_the_main_job_and_registers_the_plugin(wheel, repository, tmp_path):
    scripts = install(f"git+{repository.as_uri()}", wheel, tmp_path / "environment")
    main_job(scripts, tmp_path)
    [installed] = metadata.distributions(name="nanprobe", path=[*scripts.parent.glob("lib/*/*")])
    assert installed.entry_points.select(group="vllm.general_plugins").names == {"nanprobe"}


def test_the_wheel_runs_every_offline_command_with_neither_vllm_nor_triton(wheel, tmp_path):
    scripts = install(wheel, wheel, tmp_path / "environment")
    shutil.copytree(GOLDEN, tmp_path / "from-vllm")
    commands = [
        *(f"{name} incidents" for name in ("list", "triage", "status")),
        "report from-vllm -o report.md",
        "report incidents -o report.zip --tensors",
        "minimize incidents -o small.safetensors",
        *(f"replay {path}" for path in ("from-vllm", "report.zip", "small.safetensors")),
        "check",
    ]
    result = main_job(scripts, tmp_path, *(f"{command} --json" for command in commands))
    [incident] = result["list incidents"]
    assert result["triage incidents"]["groups"][0]["incidents"] == [incident["id"]]
    assert "workers" in result["status incidents"]
    assert "FA4 prefill attention" in (tmp_path / "report.md").read_text()
    assert result["replay from-vllm"]["reference"] == "finite"
    assert result["replay report.zip"]["reference"] == "non_finite"
    assert result["replay small.safetensors"]["reference"] == "non_finite"
    assert result["check"]["numerical"] == "yes"
