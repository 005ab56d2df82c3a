"""The test that makes its operands from seeds, and the report that holds it."""

import dataclasses
import runpy
import subprocess
import sys

import pytest
import torch

from nanprobe.incident.snapshot import Saved
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.operations.common.rows import cut, parts_of
from nanprobe.replay import randomness
from nanprobe.replay.runners import prepare, recorded_kernel
from nanprobe.reports.markdown import GITHUB_LIMIT
from rig import Fault
from tests.helpers import embedded_record, run_cli
from tests.replay import cases, offline
from tests.replay.cases import PREFILL

slow = pytest.mark.slow
BROKEN = Fault("prefill", min_kv_len=12)


def seeded_case(folder, path, edit=lambda snapshot: None):
    """What `minimize --random` writes, without the search."""
    edit(snapshot := read_snapshot(path))
    return cases.save(folder, randomness.seeded(snapshot), embedded_record(path), id="a-random")


def script_of(case):
    script = case.with_name("test_it.py")
    assert run_cli("replay", case, "--script", script, "--force").exit_code == 0
    return script


def is_one_file(script):
    return not script.with_suffix(".operands.safetensors").exists()


def fused(snapshot):
    """Make the keys and values views of one projection's output."""
    k, v = (snapshot.tensors[name].tensor for name in "kv")
    for name, view in zip("kv", torch.cat([k, v], 2).split([192, 128], 2), strict=True):
        snapshot.tensors[name] = Saved(view, "input", "keys")


def in_parts(snapshot):
    nope, rope = snapshot.tensors.pop("query").tensor.split([512, 64], 2)
    by_head = nope.transpose(0, 1).contiguous().transpose(0, 1)
    snapshot.tensors["query_nope"] = Saved(by_head, "input", "rows")
    snapshot.tensors["query_rope"] = Saved(rope.contiguous(), "input", "rows")


def many_heads(snapshot):
    for name in ("output", "q", "k", "v"):
        old = snapshot.tensors[name]
        snapshot.tensors[name] = Saved(old.tensor.repeat(1, 32, 1), old.role, old.axis)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: seeded_case(folder, PREFILL),
        lambda folder: seeded_case(folder, PREFILL, fused),
        lambda folder: seeded_case(folder, cases.paged(folder, "FLASH_ATTN_MLA", [(2, 70)])),
        lambda folder: seeded_case(folder, cases.paged(folder, "FLASHINFER", [(1, 70)], fp8=True)),
        lambda folder: seeded_case(folder, cases.paged(folder, "TRITON_MLA", [(2, 70)]), in_parts),
    ],
    ids=["strided", "fused", "halves-of-a-query", "fp8-pages", "joined-query"],
)
def test_it_makes_the_very_bytes_that_replay_gives_the_kernel(tmp_path, make):
    script = script_of(case := make(tmp_path))
    record, snapshot = embedded_record(case), read_snapshot(case)
    call, _ = prepare(recorded_kernel(record, snapshot), record, snapshot)
    made = runpy.run_path(str(script))["load"]()
    assert is_one_file(script)
    assert all(randomness.is_same(made[name], each) for name, each in call.stored.items())
    offline.assert_made_from_seeds(script)


@slow
def test_its_values_do_not_depend_on_the_cpus_vector_unit(tmp_path):
    script = script_of(seeded_case(tmp_path, PREFILL))
    total = "sum(x.double().sum().item() for x in runpy.run_path(path)['load']().values())"
    code = f"import runpy; path = {str(script)!r}; print({total})"
    plain = {"ATEN_CPU_CAPABILITY": "default"}
    there = subprocess.check_output([sys.executable, "-c", code], env=plain)
    assert float(there) == pytest.approx(eval(total, {"runpy": runpy, "path": str(script)}), 1e-12)


@slow
def test_operands_that_shared_a_buffer_still_do(tmp_path):
    path = cases.edited_prefill(tmp_path, fused)
    shares = "given['v'].data_ptr() == given['k'].data_ptr() + 384"
    prelude = cases.in_flash_attn(f"if {shares} and len(given['k']) > 4: result[-1] = torch.nan")
    small = tmp_path / "small.safetensors"
    found = offline.command_json("minimize", path, "--random", "-o", small, prelude=prelude)
    assert found["kv_len"] == 5
    script = script_of(small)
    assert [offline.run_alone(script, prelude=each).returncode for each in (prelude, "")] == [1, 0]


def test_operands_that_are_cut_apart_do_not_overwrite_each_other():
    snapshot = read_snapshot(PREFILL)
    snapshot.tensors["q"] = dataclasses.replace(snapshot.tensors["k"], axis="rows")
    part = dataclasses.replace(parts_of(embedded_record(PREFILL), snapshot)[1], rows=range(22, 23))
    small, old = cut(snapshot, [part], range(0)).tensors, snapshot.tensors["k"].tensor
    assert torch.equal(small["q"].tensor, old[22:])
    assert torch.equal(small["k"].tensor, old[3:])


@slow
def test_with_many_heads_it_stays_small_and_still_sees_one_wrong_value(tmp_path):
    script = script_of(seeded_case(tmp_path, PREFILL, many_heads))
    assert is_one_file(script)
    assert "projected(" in script.read_text()

    def status(change):
        return offline.run_alone(script, prelude=cases.in_flash_attn(change)).returncode

    rounding, one_value = "result.mul_(1.015)", "result[22, 77, 5] += result[22, 77].norm() / 8"
    assert [status(each) for each in ("pass", rounding, one_value)] == [0, 0, 1]


@pytest.mark.parametrize("name", ["q", "sinks"])
def test_a_case_that_only_claims_to_be_random_is_kept_out_of_the_text(tmp_path, name):
    def add_sinks(snapshot):
        snapshot.tensors["sinks"] = Saved(torch.arange(64.0), "weight")

    snapshot = read_snapshot(case := seeded_case(tmp_path, PREFILL, add_sinks))
    assert is_one_file(script_of(case))
    snapshot.tensors[name].tensor.view(-1)[:40] = torch.arange(40)
    cases.save(tmp_path, snapshot, embedded_record(case))
    assert not is_one_file(script_of(case))
    run_cli("report", case, "-o", tmp_path / "issue.md")
    assert "def test_kernel" not in (tmp_path / "issue.md").read_text()


def test_a_report_holds_it_whole_and_keeps_private_versions_out(tmp_path):
    case = seeded_case(tmp_path, PREFILL, many_heads)
    versions = {"vllm": "0.35.0+build.acme.com", "torch": "2.14.0", "triton": "3\nEOF\n```"}
    evidence = ["long " * 400] * 200
    record = dataclasses.replace(embedded_record(case), environment={"versions": versions})
    cases.save(tmp_path, read_snapshot(case), record, evidence=evidence)
    assert run_cli("report", case, "--no-replay", "-o", tmp_path / "issue.md").exit_code == 0
    report = (tmp_path / "issue.md").read_text()
    assert (len(report) <= GITHUB_LIMIT, "acme" in report) == (True, False)
    inline = offline.test_in(report, tmp_path).read_text()
    assert "It was recorded with torch 2.14.0." in inline
    assert (
        inline.partition("import sys")[2] == script_of(case).read_text().partition("import sys")[2]
    )


@slow
def test_the_report_of_an_incident_minimises_it_if_random_operands_fail(tmp_path):
    def report(**how):
        offline.command_json("report", PREFILL, "-o", tmp_path / "issue.md", "--force", **how)
        return (tmp_path / "issue.md").read_text()

    text = report(faults=[BROKEN])
    assert "KV length 11 passes" in text
    assert offline.status_of(offline.test_in(text, tmp_path), BROKEN) == 1
    own = read_snapshot(PREFILL).tensors["q"].tensor[22, 0, :4].tolist()
    text = report(
        prelude=cases.in_flash_attn(
            f"if given['q'][-1, 0, :4].tolist() == {own}: result[-1] = torch.nan"
        )
    )
    assert ("reproduces it" in text, "def test_kernel" in text) == (True, False)
    assert "its own fork of FlashAttention" in text
