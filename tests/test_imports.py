"""The layers of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

import nanprobe

SHARED = ["diagnosis", "reference", "incident", "numerics", "settings", "errors"]
WINGS = (["cli", "engines", "tracer", "device"], ["cli", "reports", "replay", "triage"])
ROOT = Path(nanprobe.__file__).parent


def imported_by(part):
    names = set()
    for path in [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return [name.split(".") for name in names]


@pytest.mark.parametrize("part", sorted({*SHARED, *WINGS[0], *WINGS[1]}))
def test_imports_point_down_and_only_engines_know_vllm(part):
    orders = [wing + SHARED for wing in WINGS if part in wing + SHARED]
    allowed = {below for order in orders for below in order[order.index(part) :]}
    names = imported_by(part)
    assert names
    assert {name[1] for name in names if name[0] == "nanprobe" and name[1:]} <= allowed
    packages = {name[0] for name in names}
    assert packages.isdisjoint({"rig"} | ({"vllm"} if part != "engines" else set()))
