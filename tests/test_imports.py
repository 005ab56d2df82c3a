"""The layers of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

import nanprobe

SHARED = ["diagnosis", "reference", "incident", "numerics", "settings", "errors"]
WINGS = (["cli", "engines", "tracer", "device"], ["cli", "reports", "replay", "triage"])
ROOT = Path(nanprobe.__file__).parent


def files_of(part):
    return [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]


def imported_by(paths):
    names = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return [name.split(".") for name in names]


@pytest.mark.parametrize("part", sorted({*SHARED, *WINGS[0], *WINGS[1]}))
def test_imports_point_down(part):
    orders = [wing + SHARED for wing in WINGS if part in wing + SHARED]
    allowed = {below for order in orders for below in order[order.index(part) :]}
    names = imported_by(files_of(part))
    assert names
    assert {name[1] for name in names if name[0] == "nanprobe" and name[1:]} <= allowed


def test_only_engines_and_native_replay_know_vllm_and_nothing_knows_the_rig():
    everything, allowed = (
        set(ROOT.rglob("*.py")),
        {*files_of("engines"), *files_of("replay/native")},
    )
    assert "rig" not in {name[0] for name in imported_by(everything)}
    assert {"vllm", "flashinfer"}.isdisjoint(name[0] for name in imported_by(everything - allowed))
