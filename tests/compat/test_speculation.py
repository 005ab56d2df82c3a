"""Speculative decoding, on unquantised experts and the prefill kernel that is not the default."""

import re

import pytest

from nanprobe.reference import agreement
from rig import MTP, Fault, add_draft, checkpoint
from tests.compat.release import MINOR, MOE_RUNNER, OTHER_PREFILL, OTHER_PREFILL_CONFIG, RAGGED, V1
from tests.engines.vllm.served.sites import test_speculation
from tests.engines.vllm.served.sites.test_speculation import (  # noqa: F401 (pytest runs them here too)
    test_a_drafts_fault_is_the_drafts_and_hides_no_other,
)
from tests.engines.vllm.support.harness import CHUNKED, LONG, SHORT, snapshot_of, traced_engine
from tests.helpers import affected, blame

HAS_DRAFT_SITES = MINOR >= 32


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculation")
    model = add_draft(checkpoint("moe", folder / "model"))
    options = {"attention_config": OTHER_PREFILL_CONFIG, "kv_cache_dtype": "fp8"}
    with traced_engine(model, folder, speculative_config=MTP, **options) as traced:
        yield traced


def test_healthy_traffic_is_quiet_and_the_gaps_are_listed(traced):
    assert traced.run([SHORT, LONG, CHUNKED], max_tokens=6, temperature=0.8, top_p=0.9)[1] == []
    gaps = ["model.layers.3.self_attn.attn, model.layers.3.mlp.experts"] * (not HAS_DRAFT_SITES)
    gaps += ["the sampler, where it verifies drafts"] * (MOE_RUNNER == V1)
    assert re.findall("not watching (.*?):", traced.engine.log) == gaps


@pytest.mark.skipif(not HAS_DRAFT_SITES, reason="only the draft's logits are watched")
@pytest.mark.parametrize(("leaf", "kind"), [("decode", "attention.decode"), ("moe", "moe")])
def test_a_fault_in_the_drafts_layer(traced, leaf, kind):
    [reply], [incident] = traced.run([LONG], Fault(leaf, draft=True, times=1), max_tokens=4)
    assert (incident["origin"]["model"], affected(incident)) == ("draft", [reply.id])
    assert blame(incident) == (kind, 3, "computed")


@pytest.mark.skipif(MOE_RUNNER == V1, reason="V1's sampler is not watched under speculation")
def test_the_sampler_that_verifies_drafts(traced):
    test_speculation.test_m_a_bad_word_that_earlier_tokens_complete(traced)


def test_a_decode_fault_while_the_target_verifies_drafts(traced):
    fault = Fault("decode", layer=1, min_kv_len=26, draft=False, witness=True, times=1)
    replies, [incident] = traced.run([SHORT, LONG], fault, max_tokens=8)
    assert blame(incident) == ("attention.decode", 1, "computed")
    assert (incident["origin"]["model"], affected(incident)) == ("target", [replies[1].id])
    [witness], requests = traced.engine.witnesses(), incident["batch"]["requests"]
    assert [(each["phase"], each["query_len"]) for each in requests] == [("decode", 3)] * 2
    assert [each["kv_len"] for each in requests] == witness["seq_lens"].tolist()


def test_the_other_prefill_kernel(traced):
    fault = Fault("prefill", layer=1, part="context", draft=False)
    replies, [incident] = traced.run([CHUNKED, LONG], fault, max_tokens=1)
    assert (blame(incident), affected(incident)) == (
        ("attention.prefill", 1, "computed"),
        [replies[0].id],
    )
    assert incident["origin"]["backend"] == OTHER_PREFILL
    snapshot = snapshot_of(incident)
    assert snapshot.scalars.get("lse_base") == (
        2 if OTHER_PREFILL == RAGGED and MINOR <= 28 else None
    )
    assert agreement.measure(snapshot, [0, 1, 2]).agrees


def test_unquantised_experts(traced):
    _, [incident] = traced.run([SHORT, SHORT], Fault("moe", layer=2, times=1), max_tokens=1)
    assert blame(incident) == ("moe", 2, "computed")
    assert incident["origin"]["backend"] == "TritonExperts, unquantised TRITON"
    snapshot = snapshot_of(incident)
    assert {"topk_ids", "topk_weights", "router_logits"} <= snapshot.tensors.keys()
    assert agreement.measure(snapshot, [len(SHORT) - 1]).agrees
