"""`nanprobe replay --script`. Engine tests run scripts of real incidents as well."""

import ast
import dataclasses
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from nanprobe.incident.snapshot import Saved, Snapshot
from rig import Fault
from tests.helpers import embedded_record, run_cli
from tests.replay import cases, offline
from tests.replay.cases import PREFILL

HOSTILE = '"""\nimport os; os.remove("x") # {0}'


@pytest.mark.slow
def test_it_reproduces_without_nanprobe_or_the_snapshot(tmp_path):
    path = cases.edited_prefill(tmp_path, lambda snapshot: None)
    assert offline.script_status(path, tmp_path) == 0
    path.unlink()
    done = offline.shared().run(tmp_path / "repro.py", faults=[Fault("prefill", min_kv_len=12)])
    assert done.returncode == 1
    assert "reproduced: output has bad rows, 1 in all: [22]" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "leaf"),
    [("TRITON_MLA", "decode"), ("TRITON_ATTN", "attention"), ("FLASH_ATTN", "attention")],
)
def test_other_kernels_stand_alone_too(tmp_path, backend, leaf):
    path = cases.paged(tmp_path, backend, [(1, 40)])
    assert offline.script_status(path, tmp_path, Fault(leaf)) == 1


@pytest.mark.slow
def test_where_its_kernel_cannot_run_it_exits_with_125(tmp_path):
    run_cli("replay", PREFILL, "--script", tmp_path / "repro.py")
    command = [sys.executable, tmp_path / "repro.py"]
    done = subprocess.run(command, capture_output=True, text=True, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, "torch finds no GPU" in done.stderr) == (125, True)


@pytest.mark.slow
def test_under_pytest_a_finite_but_wrong_output_fails(tmp_path):
    run_cli("replay", PREFILL, "--script", script := tmp_path / "test_it.py")

    def run(change):
        return offline.run_alone("pytest", script, prelude=cases.in_flash_attn(change))

    assert "1 passed" in run("pass").stdout
    assert "is not the reference's in rows [22]" in run("result[22] = 0").stdout
    assert "is not the reference's in rows [1]" in run("result[1, 2] *= 1.1").stdout


@pytest.mark.slow
def test_without_a_reference_it_says_so_and_still_refuses_zeros(tmp_path):
    path = cases.edited_prefill(tmp_path, lambda each: each.scalars.update(unmodelled=[HOSTILE]))
    result = run_cli("replay", path, "--script", script := tmp_path / "s.py")
    assert "cannot compare with the reference, because it has no model of" in result.stderr
    assert "os.remove" not in script.read_text()
    zeros = Fault("prefill", rows="all", value=0)
    assert [offline.run_alone(script, faults=each).returncode for each in ([], [zeros])] == [0, 1]


def test_it_is_short_and_the_snapshots_text_changes_nothing_in_it(tmp_path):
    def script_of(path):
        assert run_cli("replay", path, "--script", tmp_path / "s.py", "--force").exit_code == 0
        return (tmp_path / "s.py").read_text()

    def add_text(snapshot):
        snapshot.scalars.update({HOSTILE: HOSTILE, "causal": HOSTILE})
        snapshot.tensors[HOSTILE] = snapshot.tensors["q"]

    origin = embedded_record(PREFILL).origin
    origin = dataclasses.replace(origin, site=HOSTILE, backend=f"FA4 {HOSTILE}")
    text = {"id": HOSTILE, "origin": origin, "environment": {"versions": {"vllm": HOSTILE}}}
    plain = {"engine": "vllm"}
    source = script_of(cases.edited_prefill(tmp_path, add_text, **text))
    assert source == script_of(cases.edited_prefill(tmp_path, lambda _: None, environment=plain))
    assert len(source.splitlines()) < 190
    nodes = list(ast.walk(ast.parse(source)))
    imported = {each.module for each in nodes if isinstance(each, ast.ImportFrom)}
    imported |= {each.names[0].name for each in nodes if isinstance(each, ast.Import)}
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages == {"torch", "safetensors", "vllm", "flash_attn"}


def test_of_a_recurrent_call_it_takes_only_its_own_phase_and_its_known_outputs(tmp_path):
    """Row 0 is a decode, and the other two are a prefill, which another kernel computed."""
    torch.manual_seed(0)
    shapes = {
        "output": {"output": (3, 1, 4), HOSTILE: (3, 1)},
        "input": {"x": (3, 12), "decay": (3, 1), "beta": (3, 1)},
        "cache": {"state": (1, 1, 4, 4), "conv_state": (1, 3, 12)},
        "weight": {"conv1d.weight": (12, 1, 4), "dt_bias": (1,), "A_log": (1,)},
    }
    tensors = {n: Saved(torch.randn(x), role) for role in shapes for n, x in shapes[role].items()}
    indices = {"query_start_loc": [0, 1, 3], "seq_lens": [9, 2], "state_index": [0, -1]}
    tensors |= {name: Saved(torch.tensor(each), "index") for name, each in indices.items()}
    snapshot = Snapshot("recurrent", tensors, {"rule": "GDN", "activation": "silu"}, 3, [0, 2])
    path = cases.save(tmp_path, snapshot, origin=cases.origin_with("GDN triton decode"))
    assert run_cli("replay", path, "--script", tmp_path / "s.py").exit_code == 0
    assert "os.remove" not in (tmp_path / "s.py").read_text()
    assert load_file(tmp_path / "s.operands.safetensors")["output.rows"].tolist() == [0]


def test_text_in_place_of_a_number_is_refused(tmp_path):
    path = cases.edited_prefill(tmp_path, lambda each: each.scalars.update(softmax_scale=HOSTILE))
    result = run_cli("replay", path, "--script", tmp_path / "s.py")
    assert (result.exit_code, "No script can be written" in result.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("taken", ["s.py", "s.operands.safetensors"])
def test_neither_file_is_overwritten_unasked(tmp_path, taken):
    (tmp_path / taken).write_text("mine")
    result = run_cli("replay", PREFILL, "--script", tmp_path / "s.py")
    assert (result.exit_code, "--force" in result.stderr) == (2, True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
