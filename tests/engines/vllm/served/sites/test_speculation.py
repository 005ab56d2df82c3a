"""Speculative decoding, under graphs and with an FP8 cache."""

import math

import pytest
import torch

from rig import MTP, Fault, add_draft, checkpoint
from tests.engines.vllm.support.harness import LONG, MEDIUM, SHORT, snapshot_of, traced_engine
from tests.engines.vllm.support.sampling import NUCLEUS, ONLY, WORD, run
from tests.helpers import affected, blame, evidence
from tests.replay import offline


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculation")
    model = add_draft(checkpoint("moe", folder / "model"))
    options = {"mode": "breakable", "speculative_config": MTP, "kv_cache_dtype": "fp8"}
    with traced_engine(model, folder, **options) as traced:
        yield traced


def test_healthy_traffic_and_dirty_padding(traced):
    faults = [Fault(leaf, rows="padding") for leaf in ("decode", "moe")]
    assert traced.run([SHORT, LONG], *faults, max_tokens=8)[1] == []
    assert "not watching" not in traced.engine.log


def test_the_target_is_covered_with_several_rows_a_request(traced):
    fault = Fault("decode", layer=1, min_kv_len=26, draft=False, witness=True, times=1)
    replies, [incident] = traced.run([SHORT, LONG], fault, max_tokens=8)
    assert (blame(incident), incident["origin"]["model"]) == (
        ("attention.decode", 1, "computed"),
        "target",
    )
    assert affected(incident) == [replies[1].id]
    [witness], requests = traced.engine.witnesses(), incident["batch"]["requests"]
    assert [each["query_len"] for each in requests] == [3, 3]
    # Not the host's count, which includes rejected drafts.
    assert [each["kv_len"] for each in requests] == witness["seq_lens"][:2].tolist()
    assert snapshot_of(incident).tensors["kv_cache"].tensor.dtype == torch.float8_e4m3fn

    assert offline.replay(incident["path"], fault)["native"] == "reproduced"
    [replayed] = offline.shared().witnesses()
    for name in ("cum_seq_lens_q", "seq_lens", "max_q_len"):  # by which TRT-LLM picks a kernel
        torch.testing.assert_close(replayed[name], witness[name])


@pytest.mark.parametrize(
    ("fault", "kind", "rows"),
    [
        (Fault("moe", draft=True, times=1), "moe", 23),
        (Fault("prefill", draft=True, min_kv_len=20, times=1), "attention.prefill", 23),
        (Fault("decode", draft=True, min_kv_len=21, times=1), "attention.decode", 2),
    ],
)
def test_a_fault_in_the_drafts_layer_is_named_in_either_pass(traced, fault, kind, rows):
    replies, [incident] = traced.run([SHORT, LONG], fault, max_tokens=2)
    assert (blame(incident), incident["origin"]["model"]) == ((kind, 3, "computed"), "draft")
    snapshot = snapshot_of(incident)
    assert (affected(incident), snapshot.row_base + snapshot.live_rows) == ([replies[1].id], rows)


def test_a_drafts_fault_is_the_drafts_and_hides_no_other(traced):
    [healthy], _ = traced.run([LONG], max_tokens=8)
    [reply], [incident] = traced.run(
        [LONG], Fault("moe", draft=True, row=0, rows="all"), max_tokens=8
    )
    assert (incident["origin"]["model"], affected(incident)) == ("draft", [reply.id])
    assert reply.token_ids == healthy.token_ids
    line = next(each for each in traced.engine.log.splitlines() if incident["id"] in each)
    assert "WARNING" in line
    assert "draft model's" in line

    faults = (
        Fault("moe", draft=True, rows="all"),
        Fault("decode", layer=0, min_kv_len=27, draft=False),
    )
    _, incidents = traced.run([LONG], *faults, max_tokens=8)
    # The draft's site may still be muted, and then its snapshot comes as a second incident.
    found = {(each["origin"]["model"], each["origin"]["kind"]) for each in incidents}
    assert found == {("draft", incident["origin"]["kind"]), ("target", "attention.decode")}


def test_healthy_verification_raises_nothing(traced):
    given = {**NUCLEUS, "logprobs": 1, "max_tokens": 3}
    assert run(traced, [(SHORT, given), (MEDIUM, {"max_tokens": 3})])[1] == []
    assert traced.engine.stats()[0]["replays"] > 0


def test_m_a_bad_word_that_earlier_tokens_complete(traced):
    given = {**ONLY, "bad_words": [WORD * 2], "max_tokens": 2}
    ids, [incident] = run(traced, [(SHORT, {"max_tokens": 2}), (MEDIUM, given)])
    assert blame(incident) == ("sampler.bad_words", None, "empty_row")
    assert affected(incident) == [ids[1]]
    assert "shape [6, 512]" in evidence(incident)


def test_a_top_k_fault_in_a_later_row_blames_its_request(traced):
    given = {"temperature": 0.8, "top_k": 5, "seed": 1, "max_tokens": 2}
    fault = Fault("top_k_top_p", row=2, value=-math.inf, times=1)
    ids, [incident] = run(traced, [(SHORT, given), (MEDIUM, given)], fault)
    assert blame(incident) == ("sampler.top_k", None, "empty_row")
    assert affected(incident) == [ids[0]]
