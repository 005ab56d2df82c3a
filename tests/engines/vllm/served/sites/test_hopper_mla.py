"""MLA as an H200 serves it: FA3's prefill, and FA3's decode or, with an FP8 cache, FlashMLA's."""

import math

import pytest

from rig import Fault
from tests.engines.vllm.support import healthy, sampling
from tests.engines.vllm.support.audited import AUDIT, serve
from tests.engines.vllm.support.harness import LONG, MEDIUM, SHORT, snapshot_of, traced_engine
from tests.engines.vllm.support.replayed import assert_same_call
from tests.helpers import affected, blame, evidence
from tests.operations.cases import compared
from tests.replay import offline

# Each backend's decode kernel also takes the prompts up to this length.
LONGEST_DECODE = {"FLASH_ATTN_MLA": 512, "FLASHMLA": 128}


@pytest.fixture(scope="module", params=LONGEST_DECODE)
def traced(request, model, tmp_path_factory):
    step = LONGEST_DECODE[request.param] + 16
    kind, options = "kimi_int4", {"mode": "full"}  # as `vllm serve` runs it
    if request.param == "FLASHMLA":  # which reads each of these blocks as two pages
        kind, options = "moe", {"mode": "breakable", "kv_cache_dtype": "fp8", "block_size": 128}
    options |= {"gpu": "H200", "env": AUDIT, "max_num_batched_tokens": step}
    with traced_engine(model(kind), tmp_path_factory.mktemp("hopper"), **options) as traced:
        traced.backend, traced.step = request.param, step
        yield traced


@pytest.fixture(autouse=True)
def _empty_cache(traced):
    traced.fill_cache(0)


def prompt(length):
    return [3 + place * place % 499 for place in range(length)]


def test_healthy_traffic_dirty_padding_and_a_dummy_step(traced):
    requests = [(each, {"max_tokens": 4}) for each in (SHORT, LONG, MEDIUM)]
    sampling.run(traced, requests, Fault("decode", rows="padding"))  # which forbids a sync
    traced.engine.dummy_step()
    assert traced.incidents() == []
    assert " 0 unwatched" in traced.engine.log


def test_the_sites_of_a_decode_graph_share_one_scan(traced):
    assert traced.launches_in_a_graph() == ["scan_held"]


def test_a_healthy_decode_agrees_with_its_reference(traced):
    formats = {"decode": "FP8" if traced.backend == "FLASHMLA" else "bf16"}
    healthy.check(traced, formats, max_tokens=2)


@pytest.mark.parametrize(
    ("prompts", "min_kv_len", "graph"),
    [([SHORT, LONG], 22, "full"), ([LONG[::-1], LONG], 20, "piecewise")],
    ids=["padded-decodes", "short-prompts"],
)
def test_a_decode_fault(traced, tmp_path, prompts, min_kv_len, graph):
    fault = Fault("decode", layer=1, min_kv_len=min_kv_len, times=1, witness=True)
    replies, [incident] = traced.run(prompts, fault)
    assert blame(incident) == ("attention.decode", 1, "computed")
    assert (incident["origin"]["backend"], incident["batch"]["graph_mode"]) == (
        traced.backend,
        graph,
    )
    hit = [reply.id for reply, each in zip(replies, prompts, strict=True) if len(each) == 20]
    assert affected(incident) == hit
    assert compared(snapshot_of(incident)).agreement.error < 0.005

    served = assert_same_call(traced, incident, fault)
    if traced.backend == "FLASH_ATTN_MLA":
        assert served["num_splits"] == 32
        assert (served["max_seqlen_k"] == 16384) == (graph == "full")
    assert offline.kernel_agrees(incident["path"], "--backend", "TRITON_MLA")
    assert offline.script_status(incident["path"], tmp_path, fault) == 1


def test_a_fault_in_the_context_of_a_long_prompt(traced):
    fault = Fault("prefill", layer=1, part="context", times=1, witness=True)
    _, [incident] = traced.run([prompt(2 * traced.step)], fault, max_tokens=1)
    assert blame(incident) == ("attention.prefill", 1, "computed")
    assert incident["origin"]["backend"] == "FLASH_ATTN (FA3)"
    assert compared(snapshot_of(incident)).agreement.error < 0.005
    assert assert_same_call(traced, incident, fault)["fa_version"] == 3


def test_a_bad_write_of_a_prompt_that_the_decode_kernel_takes(traced):
    _, [incident] = traced.run([prompt(70)], Fault("cache_write", layer=1, times=1), max_tokens=1)
    assert blame(incident) == ("kv_write", 1, "computed")
    assert f"offset {69 if traced.backend == 'FLASHMLA' else 69 % 64}." in evidence(incident)


def test_a_stale_tail(traced):
    traced.fill_cache(0xFF if traced.backend == "FLASHMLA" else math.nan, first_block=2)
    _, [incident] = traced.run([SHORT], Fault("decode", layer=2, defect="reads_tail"))
    assert blame(incident) == ("attention.decode", 2, "cache_tail")


def test_the_audit_names_a_decode_that_reads_anothers_page(traced):
    traced.run([SHORT], max_tokens=1)
    assert traced.engine.on_llm(serve, [SHORT, LONG], 12).audits >= 12
    assert traced.incidents() == []
    traced.engine.plant(Fault("decode", layer=1, defect="neighbours_page"))
    traced.engine.on_llm(serve, [SHORT, LONG], 24)
    assert {blame(each) for each in traced.incidents()} == {("attention.decode", 1, "mismatch")}
