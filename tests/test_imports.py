"""The layers of docs/internals/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import nanprobe
from nanprobe.operations import KINDS, OPERATIONS

# In each list a part may import only those that follow it.
SHARED = ["diagnosis", "reference", "operations", "incident", "numerics", "settings", "errors"]
SHARED += ["text"]
WINGS = (
    ["cli", "engines", "tracer", "device"],
    ["cli", "reports", "replay", "triage", "check"],
)
DRIVERS = ["cli", "reports", "replay", "triage", "check", "diagnosis", "reference", "tracer"]
DRIVERS += ["device", "incident", "api"]
ROOT = Path(nanprobe.__file__).parent


def files_of(part):
    return [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]


def nodes_of(paths):
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imported_by(paths):
    names = set()
    for _, node in nodes_of(paths):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return [name.split(".") for name in names]


def modules_after(code):
    printed = subprocess.check_output(
        [sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)"], text=True
    )
    return set(printed.split())


@pytest.mark.parametrize("part", sorted({*SHARED, *WINGS[0], *WINGS[1]}))
def test_imports_point_down(part):
    orders = [wing + SHARED for wing in WINGS if part in wing + SHARED]
    allowed = {below for order in orders for below in order[order.index(part) :]}
    names = imported_by(files_of(part))
    assert names
    ours = [name[1:] for name in names if name[0] == "nanprobe" and name[1:]]
    # Any driver may ask an engine's profile, and so may the summary, for the engine's words.
    if part not in SHARED or part == "operations":
        ours = [name for name in ours if name[:2] != ["engines", "profile"]]
    assert {name[0] for name in ours} <= allowed


def test_only_its_plugin_and_native_replay_know_vllm_and_nothing_knows_the_rig():
    everything = set(ROOT.rglob("*.py"))
    native = {*files_of("operations/*/replay"), *files_of("operations/*/kernels")}
    others = everything - native - set(files_of("engines/vllm"))
    assert "rig" not in {name[0] for name in imported_by(everything)}
    assert {"vllm", "flashinfer"}.isdisjoint(name[0] for name in imported_by(others))
    elsewhere = everything - set(files_of("engines/sglang"))
    assert "sglang" not in {name[0] for name in imported_by(elsewhere)}


@pytest.mark.parametrize("part", DRIVERS)
def test_a_driver_names_no_operation(part):
    families = {each.family for each in OPERATIONS.values()}
    assert families.isdisjoint(".".join(name[:3]) for name in imported_by(files_of(part)))
    names = {*OPERATIONS, *KINDS}
    named = [
        f"{path.relative_to(ROOT)}:{node.lineno} {node.value}"
        for path, node in nodes_of(files_of(part))
        if isinstance(node, ast.Constant) and str(node.value).rstrip(".") in names
    ]
    assert named == []


@pytest.mark.slow
def test_a_worker_imports_no_replay():
    modules = modules_after(
        "import nanprobe.engines.pytorch.attach\n"
        "from nanprobe.operations import OPERATIONS\n"
        "for each in OPERATIONS.values(): each.load()"
    )
    assert "nanprobe.operations.moe.diagnosis" in modules
    assert [name for name in modules if name.startswith("nanprobe") and ".replay" in name] == []
    assert "replay" not in {word for name in imported_by(files_of("engines")) for word in name}


def test_operations_and_profiles_are_described_without_torch():
    modules = modules_after(
        "import nanprobe.operations.summary\n"
        "from nanprobe.engines.profile import ENGINES, profile_of\n"
        "for name in ENGINES: profile_of({'engine': name})"
    )
    assert "nanprobe.engines.vllm.profile" in modules
    assert {"torch", "vllm"}.isdisjoint(modules)
