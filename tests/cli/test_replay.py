"""The prefill reference, and what `replay` concludes from it."""

import dataclasses
import itertools
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nanprobe import reference
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.incident.snapshot_file import read_snapshot, write_snapshot
from tests.helpers import GOLDEN, cli_json, embedded_record, run_cli, run_python

SNAPSHOT = GOLDEN / "snapshot.safetensors"
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the real kernel would run")


@given(
    lengths=st.lists(st.tuples(st.integers(1, 300), st.integers(0, 40)), min_size=1, max_size=3),
    causal=st.booleans(),
    key_heads=st.sampled_from([1, 2, 4]),
)
def test_prefill_agrees_with_torchs_own_attention(lengths, causal, key_heads):
    torch.manual_seed(0)
    queries = [0, *itertools.accumulate(new for new, _ in lengths)]
    keys = [0, *itertools.accumulate(new + old for new, old in lengths)]
    q, k = torch.randn(queries[-1], 4, 12), torch.randn(keys[-1], key_heads, 12)
    v = torch.randn(keys[-1], key_heads, 8)
    expected = []
    for (a, b), (c, d) in zip(itertools.pairwise(queries), itertools.pairwise(keys), strict=True):
        mask = torch.ones(b - a, d - c).tril((d - c) - (b - a)).bool() if causal else None
        heads_first = (each.transpose(0, 1) for each in (q[a:b], k[c:d], v[c:d]))
        result = F.scaled_dot_product_attention(*heads_first, mask, scale=0.3, enable_gqa=True)
        expected.append(result.transpose(0, 1))

    tensors = {"q": q, "k": k, "v": v}
    tensors |= {"cu_seqlens_q": torch.tensor(queries), "cu_seqlens_k": torch.tensor(keys)}
    saved = {name: Saved(tensor, "input") for name, tensor in tensors.items()}
    snapshot = Snapshot("mla_prefill", saved, {"softmax_scale": 0.3, "causal": causal})
    output = reference.evaluate(snapshot, torch.arange(len(q)))["output"]
    torch.testing.assert_close(output, torch.cat(expected), atol=1e-5, rtol=1e-4)


@needs_no_gpu
def test_the_fixed_keys():
    replay = cli_json("replay", GOLDEN)
    assert replay["reference"] == "finite"
    assert replay["native"] == "unavailable"
    assert {each["name"]: each["cures"] for each in replay["what_if"]} == dict.fromkeys(
        ["contiguous", "request_alone"]
    )
    assert "points to the kernel" in replay["conclusion"]
    assert "unconfirmed" in replay["conclusion"]
    assert {each["reason"].partition(":")[0] for each in replay["what_if"]} == {"not tried"}


@pytest.mark.parametrize(
    ("name", "value", "cause", "words"),
    [("k", torch.nan, "bad_input", "look upstream"), ("q", 3e38, "computed", "may be innocent")],
)
def test_operands_with_no_finite_result_do_not_blame_the_kernel(
    tmp_path, name, value, cause, words
):
    snapshot = read_snapshot(SNAPSHOT)
    snapshot.tensors[name].tensor[22] = value
    record = dataclasses.replace(embedded_record(SNAPSHOT), cause=cause)
    write_snapshot(path := tmp_path / "s.safetensors", snapshot, record)
    replay = cli_json("replay", path)
    assert replay["reference"] == "non_finite"
    assert words in replay["conclusion"]


@needs_no_gpu
@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_never_imports_vllm():
    code = (
        "import atexit; atexit.register(lambda: print('vllm' in sys.modules))\n"
        "from nanprobe.cli import main; main()"
    )
    done = run_python(code, "replay", GOLDEN, "--check")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (125, "False")
    assert "unavailable: FA4 needs a GPU, and torch finds none" in done.stdout


def test_without_the_kernels_package_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    other = cli_json("replay", GOLDEN, "--backend", "TRTLLM_RAGGED")["backend"]
    assert other["reason"] == "TRTLLM_RAGGED needs flashinfer, which is not installed"


def test_a_backend_of_another_operation_is_refused_with_the_choices():
    result = run_cli("replay", GOLDEN, "--backend", "TRITON_MLA")
    assert result.exit_code == 2
    assert "Choose from FA4, FA3, FA2, TRTLLM_RAGGED" in result.stderr


def test_a_record_without_a_snapshot_cannot_be_checked(tmp_path):
    assert (
        run_cli("replay", shutil.copy(GOLDEN / "incident.json", tmp_path), "--check").exit_code
        == 125
    )
