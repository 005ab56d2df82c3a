"""Operands that the rig cannot serve, through the plugin's own operand tables and a real tracer."""

import numpy as np
import pytest
import torch

from nanprobe.device import layout
from nanprobe.device.link import HostLink
from nanprobe.device.operands import OperandTable
from nanprobe.incident import Role
from nanprobe.numerics.formats import non_finite
from nanprobe.operations.attention import MERGE, MLA_DECODE, MLA_PREFILL
from nanprobe.settings import Settings
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.tracer import Tracer
from tests.device.harness import same_bits, with_nan
from tests.engines.vllm.support.harness import snapshot_of
from tests.helpers import cli_json, evidence

PAGE = 64


def trace(folder, site, tensors, kv_len):
    """One step of one request, with the default arena."""
    rows = len(tensors["output"])
    link, capacities = HostLink(torch.device("cpu")), [rows] * layout.SPACES
    tracer = Tracer(Settings(dir=folder), link, [site], capacities, Identity({}))
    lengths, starts = (np.array([rows]), np.array([kv_len])), [np.array([0, rows])] * layout.SPACES
    tracer.begin(StepBatch(["r"], *lengths, np.array([rows > 1]), rows, starts))
    site.probe(tensors)
    tracer.close(120)
    return cli_json("list", folder)


def decode(folder, cache, blocks, length, output=None, cache_dtype="auto"):
    site = Site("layers.0.decode", MLA_DECODE, "Big")
    site.page_size, site.scalars = PAGE, {"kv_cache_dtype": cache_dtype}
    tensors = {
        "output": torch.full((1, 8, 512), torch.nan) if output is None else output,
        "query": torch.ones(1, 8, 576),
        "null_block": cache[:1],
        "kv_cache": cache,
        "block_table": torch.tensor([blocks]),
        "seq_lens": torch.tensor([length]),
        "query_start_loc": torch.tensor([0, 1]),
    }
    return trace(folder, site, tensors, length)


@pytest.mark.slow
def test_a_64k_key_chunk_of_8_heads_keeps_the_bad_head_and_replays(tmp_path):
    keys = 1 << 16
    context = OperandTable(MLA_PREFILL.operands_with(k=Role.CACHE, v=Role.CACHE))
    site = Site("layers.0.chunk", MLA_PREFILL, "Big", operands=context)
    site.scalars = {"softmax_scale": 0.07, "causal": False}
    tensors = {
        "output": with_nan(torch.zeros(16, 8, 128, dtype=torch.bfloat16), 9, 5),
        "q": torch.randn(16, 8, 192).bfloat16(),
        "k": torch.zeros(keys, 8, 192, dtype=torch.bfloat16),
        "v": torch.zeros(keys, 8, 256, dtype=torch.bfloat16)[..., 128:],
        "cu_seqlens_q": torch.tensor([0, 16]),
        "cu_seqlens_k": torch.tensor([0, keys]),
    }
    tensors["k"][:, 5].normal_()
    tensors["v"][:, 5].normal_()
    [incident] = trace(tmp_path, site, tensors, keys + 16)
    assert (incident["snapshot"]["state"], incident["cause"]) == ("partial", "computed")
    assert "row 9, head 5" in evidence(incident)
    kept = snapshot_of(incident).tensors
    assert all(
        same_bits(kept[name].tensor, tensors[name][:, 5:6]) for name in ("output", "q", "k", "v")
    )
    assert cli_json("replay", tmp_path)["reference"] == "finite"


@pytest.mark.slow
def test_a_256k_decode_keeps_the_page_that_holds_the_fault(tmp_path):
    length = 1 << 18
    cache = with_nan(torch.zeros(length // PAGE + 1, PAGE, 576, dtype=torch.bfloat16), 2, 7, 0)
    [incident] = decode(tmp_path, cache, list(range(1, len(cache))), length)
    assert (incident["snapshot"]["state"], incident["cause"]) == ("partial", "cache")
    assert "block 2, offset 7" in evidence(incident)
    kept = snapshot_of(incident).tensors
    ids = kept["block_ids"].tensor.tolist()
    assert 3000 < len(ids) < 4096
    assert {0, len(cache) - 1} <= set(ids)
    assert same_bits(kept["kv_cache"].tensor[ids.index(2)], cache[2])


@pytest.mark.parametrize(("block", "wraps"), [(58_253, False), (58_255, True)])
def test_kind_i_an_offset_that_passes_32_bits(tmp_path, block, wraps):
    cache = torch.empty(60_000, PAGE, 576, dtype=torch.float8_e4m3fn)  # almost none is touched
    cache[0], cache[block] = 0, 1
    stride = cache.stride(0)
    offset = int(torch.tensor(block * stride).int())
    # A kernel that computes its offset in 32 bits, and finds garbage where that goes negative.
    output = torch.full((1, 8, 512), torch.nan if offset < 0 else 1.0)
    incidents = decode(tmp_path, cache, [block], 5, output)
    assert len(incidents) == wraps
    for incident in incidents:
        assert incident["cause"] == "computed"
        assert f"block {block} at a stride of {stride} reaches past 2^31 elements" in evidence(
            incident
        )
        assert snapshot_of(incident).tensors["block_ids"].tensor.tolist() == [0, block]


def mixed_rows():
    torch.manual_seed(0)
    parts = torch.randn(2, PAGE, 512).to(torch.float8_e4m3fn), torch.rand(2, PAGE, 4)
    parts += (torch.randn(2, PAGE, 64).bfloat16(),)
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def test_mixed_format_rows_raise_no_false_alarm(tmp_path):
    cache = mixed_rows()
    assert non_finite(cache[1].view(torch.float8_e4m3fn)).any()  # if misread as plain FP8
    assert decode(tmp_path, cache, [1], PAGE, torch.ones(1, 8, 512), "fp8_ds_mla") == []
    [incident] = decode(tmp_path, cache, [1], PAGE, cache_dtype="fp8_ds_mla")
    assert incident["cause"] == "computed"


@pytest.mark.parametrize(("cache_dtype", "cause"), [("fp8_ds_mla", "cache"), ("future", "unknown")])
def test_a_bad_scale_in_a_mixed_format_row(tmp_path, cache_dtype, cause):
    cache = mixed_rows()
    cache[1, 3, 512:528].view(torch.float32)[2] = torch.nan
    [incident] = decode(tmp_path, cache, [1], PAGE, cache_dtype=cache_dtype)
    assert incident["cause"] == cause


@pytest.mark.parametrize("empty", [torch.inf, -torch.inf])
def test_either_sign_of_lse_may_mark_a_side_with_no_keys(tmp_path, empty):
    site = Site("layers.0.merge", MERGE, "Big")
    values = torch.ones(2, 8, 128)
    tensors = {"output": values.clone(), "prefix_output": values * 0, "suffix_output": values}
    tensors |= {"prefix_lse": torch.full((2, 8), empty), "suffix_lse": torch.zeros(2, 8)}
    assert trace(tmp_path, site, tensors, 2) == []

    tensors["output"][1] = torch.nan  # a merge that trips over it
    [incident] = trace(tmp_path, site, tensors, 2)
    assert incident["cause"] == "computed"
    assert "The prefix has no keys for row 1" in evidence(incident)
