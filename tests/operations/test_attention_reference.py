"""The references for paged attention, and for the write to its cache."""

import dataclasses
import json
import math
import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nanprobe.incident.snapshot import Saved, Source
from nanprobe.operations.attention import reference
from nanprobe.reference import agreement
from tests.helpers import run_python
from tests.operations import cases
from tests.operations.cases import FP8, PAGE, compared, computed, edited, ordinary, snapshot_of

REQUESTS = st.lists(st.tuples(st.integers(1, 20), st.integers(0, 90)), min_size=1, max_size=3)


@given(REQUESTS, st.sampled_from([1, 2, 4]), st.sampled_from([None, 1, 7, 40]), st.booleans())
def test_ordinary_attention_agrees_with_torchs_own(requests, key_heads, window, heads_first):
    torch.manual_seed(0)
    snapshot, pages = ordinary(requests, key_heads, sliding_window=window)
    expected = []
    for rows, slots in cases.each_request(pages):
        q = snapshot.tensors["q"].tensor[rows]
        cached = len(slots) - len(q)
        mask = torch.ones(len(q), len(slots)).tril(cached).triu(cached - (window or 999) + 1)
        operands = (each.transpose(0, 1) for each in (q, *slots.chunk(2, 2)))
        result = F.scaled_dot_product_attention(*operands, mask.bool(), scale=0.2, enable_gqa=True)
        expected.append(result.transpose(0, 1))
    if heads_first:
        snapshot = edited(snapshot, {"slot_axis": 2}, kv_cache=pages["kv_cache"].transpose(1, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "KEYS", 2 * PAGE)  # so that even these come in several pieces
        torch.testing.assert_close(computed(snapshot), torch.cat(expected), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_each_option_agrees_with_vllms_triton_kernel_and_matters(pytestconfig):
    # With no GPU, vLLM leaves Triton on only if the devices are hidden.
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    code = "import tests.operations.triton_attention"
    result = run_python(code, env=env, cwd=pytestconfig.rootpath, check=True)
    errors = json.loads(result.stdout.splitlines()[-1])
    assert list(errors) == ["window", "soft_cap", "sinks", "alibi", "fp8"]
    for option, (modelled, ignored) in errors.items():
        assert modelled < 0.002 < 0.1 < ignored, option


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, FP8])
def test_mla_decode_with_several_queries_a_request(dtype):
    result = agreement.measure(cases.mla_decode([(1, 70), (3, 15), (1, 0)], dtype=dtype), range(5))
    assert (result.rows_compared, result.agrees) == (5, True)
    assert result.error < result.tolerance / 3


def test_the_query_may_come_in_two_parts_and_the_scales_as_products():
    snapshot = cases.mla_decode([(2, 30)], dtype=FP8)
    nope, rope = snapshot.tensors["query"].tensor.split(32, -1)
    products = {"bmm1_scale": snapshot.scalars["softmax_scale"] / 8, "bmm2_scale": 0.25}
    scalars = products | {"q_scale": 9, "k_scale": 9}
    other = edited(snapshot, scalars, ["query"], query_nope=nope, query_rope=rope)
    torch.testing.assert_close(computed(other), computed(snapshot))


def packed(latent, rotary):
    """As vLLM's FlashMLA backend describes fp8_ds_mla. Only a CUDA kernel writes it."""
    scales = latent.unflatten(-1, (4, 128)).abs().amax(-1) / 448
    quantised = (latent / scales.repeat_interleave(128, -1)).to(FP8)
    return torch.cat([x.view(torch.uint8) for x in (quantised, scales, rotary.bfloat16())], -1)


def test_rows_that_hold_their_own_scales():
    snapshot = cases.mla_decode([(1, 40)], rank=512, rotary=64)
    latent, rotary = snapshot.tensors["kv_cache"].tensor.float().split(512, -1)
    rows, name = packed(latent, rotary), {"kv_cache_dtype": "fp8_ds_mla"}
    assert 0.005 < agreement.measure(edited(snapshot, name, kv_cache=rows), [0]).error < 0.1
    written = {"output": rows[1], "kv_c": latent[1], "k_pe": rotary[1, :, None]}
    write = snapshot_of("kv_write", name, **written, slot_mapping=torch.arange(PAGE) - 1)
    result = agreement.measure(write, range(PAGE))
    assert (result.rows_compared, result.format, result.agrees) == (PAGE - 1, "FP8", True)

    unknown = compared(edited(snapshot, {"kv_cache_dtype": "turbo"}, kv_cache=rows))
    assert unknown.reason == "the layout of the cache format turbo is not known"


def test_only_slots_that_a_row_sees_can_spoil_it():
    snapshot, pages = ordinary([(4, 36)], sliding_window=10)
    clean, (first, second, last) = computed(snapshot), pages["block_table"][0]
    cache = pages["kv_cache"]
    cache[0] = cache[first] = cache[second, :11] = cache[last, 8:] = math.nan
    assert computed(snapshot).equal(clean)

    cache[last, 6, 1, 8] = math.nan  # a value of the third query's own token
    assert computed(snapshot).isnan().any(2).tolist() == [[False] * 4] * 2 + [[0, 0, 1, 1]] * 2
    assert compared(snapshot).first_bad_stage == "output"
    cache[last, 6, 1, 0] = math.nan  # and its key
    assert compared(snapshot).first_bad_stage == "scores"


def test_one_head_reads_the_key_head_that_it_shares():
    snapshot, _ = ordinary([(3, 30)], weights={"sinks": torch.randn(4)})
    expected, q = computed(snapshot)[:, 2:3], snapshot.tensors["q"].tensor
    kept = {"head": 2, "source": Source(list(q.shape), list(q.stride()))}
    output = Saved(expected.clone(), "output", **kept)
    one = edited(snapshot, q=Saved(q[:, 2:3], "input", **kept), output=output)
    assert agreement.measure(one, range(3)).error < 1e-5
    output.tensor[1] *= 2
    assert agreement.measure(one, range(3)).where == "output, row 1, head 2"


@pytest.mark.parametrize(("value", "verdict"), [(0, "finite"), (math.nan, "non_finite")])
def test_missing_pages_leave_a_verdict_and_no_error(value, verdict):
    snapshot = dataclasses.replace(cases.mla_decode([(1, 99)]), bad_rows=[0])
    ids = snapshot.tensors["block_table"].tensor[0, [1, 5, 6]].long()
    cache = snapshot.tensors["kv_cache"].tensor[ids]
    cache[0, 3] = value
    result = compared(edited(snapshot, kv_cache=cache, block_ids=ids))
    assert (result.verdict, result.relative_error, result.agreement) == (verdict, None, None)
    assert "only 3 of a request's 7 KV pages were kept" in result.notes[0]
    assert compared(edited(snapshot, kv_cache=cache, block_ids=ids + 99)).verdict == "unavailable"


LARGE = """
import re, torch
from nanprobe.replay.compare import compare
from tests.operations.cases import ATTENTION, snapshot_of

def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)

if sys.argv[1] == "decode":
    ids = torch.arange(8192)
    snapshot = snapshot_of(
        "mla_decode", ATTENTION | {"kv_lora_rank": 512}, bad_rows=[0], output=ones(1, 8, 512),
        query=ones(1, 8, 576), kv_cache=ones(8192, 16, 576), block_ids=ids, block_table=ids[None],
        seq_lens=torch.tensor([1 << 17]), query_start_loc=torch.tensor([0, 1]))
else:
    snapshot = snapshot_of(
        "mla_prefill", ATTENTION, bad_rows=[8000], output=ones(8192, 8, 128), q=ones(8192, 8, 192),
        k=ones(65536, 8, 192), v=ones(65536, 8, 128),
        cu_seqlens_q=torch.tensor([0, 8192]), cu_seqlens_k=torch.tensor([0, 65536]))

def progress(done, total):
    print(done, total)
    if done > 1 or done == total:  # every later block is like this one
        # Not ru_maxrss, which starts at the parent's.
        sys.exit(print(re.search("VmHWM:(.*) kB", open("/proc/self/status").read())[1]))

compare(snapshot, progress)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "steps"), [("decode", ["0 1", "1 1"]), ("prefill", ["0 8192", "1 8192", "257 8192"])]
)
def test_long_requests_go_in_blocks_with_the_bad_row_first(case, steps, pytestconfig):
    result = run_python(LARGE, case, without=["vllm"], cwd=pytestconfig.rootpath, check=True)
    *progress, kibibytes = result.stdout.splitlines()
    assert progress == steps
    assert int(kibibytes) < 2 << 20
