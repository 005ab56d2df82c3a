"""The causes that only an MoE or a quantised GEMM can have, from made-up snapshots."""

import math

import pytest
import torch

from nanprobe.diagnosis import Sighting, diagnose
from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.operations.moe import routing

SETTINGS = {"scoring": "sigmoid", "top_k": 2, "groups": 1, "has_bias": False, "renormalize": True}
SETTINGS |= {"routed_scaling_factor": 1.0, "experts": 8, "local_experts": 8}
UPPER_HALF = {"expert_map": torch.tensor([-1] * 4 + [0, 1, 2, 3])}


def moe(bad_rows, dirty=(), weights=None, logits=None, **scalars):
    """Three live rows and one of padding. Row n goes to experts 2n and 2n + 1."""
    output, given = torch.ones(4, 8), torch.ones(4, 8)
    output[list(bad_rows)], given[list(dirty)] = math.nan, math.nan
    logits = torch.eye(4).repeat_interleave(2, 1) if logits is None else logits
    tensors = {
        "output": Saved(output, "output", "rows"),
        "input": Saved(given, "input", "rows"),
        "router_logits": Saved(logits, "inner", "rows"),
    }
    tensors |= {name: Saved(each, "weight") for name, each in (weights or {}).items()}
    return Snapshot("moe", tensors, SETTINGS | scalars, 3, list(bad_rows))


def decide(snapshot):
    finding = diagnose(Sighting(False, "before"), snapshot)
    return finding.cause, " ".join(finding.evidence)


def ones_but(index, value, size=8):
    return torch.ones(size).index_fill(0, torch.tensor(index), value)


@pytest.mark.parametrize(
    ("scale", "bad_rows", "dirty", "cause"),
    [
        ("batch", [0, 1, 2], [3], "padding_leak"),
        ("static", [0, 1, 2], [3], "padding_leak"),
        ("batch", [1], [3], "computed"),
        ("static", [0, 1], [3], "computed"),
        ("row", [0, 1, 2], [3], "computed"),
        ("none", [0, 1, 2], [3], "computed"),
        ("batch", [0, 1, 2], [], "computed"),
        ("batch", [0, 1, 2], [1, 3], "bad_input"),
        ("batch", [0, 2], [1, 3], "bad_input"),  # row 1 went bad at an earlier site
    ],
)
def test_padding_is_suspected_only_where_rows_mix(scale, bad_rows, dirty, cause):
    assert decide(moe(bad_rows, dirty, activation_scale=scale))[0] == cause


def test_rows_that_are_only_partly_bad_are_no_leak():
    snapshot = moe([0, 1, 2], [3], activation_scale="static")
    snapshot.tensors["output"].tensor[:3] = ones_but(0, math.inf)
    assert decide(snapshot)[0] == "computed"


def test_a_leak_may_spare_the_rows_that_other_ranks_compute():
    scalars = {"activation_scale": "batch", "expert_parallel": True, "local_experts": 4}
    assert decide(moe([2], [3], UPPER_HALF, **scalars))[0] == "padding_leak"
    assert decide(moe([0], [3], UPPER_HALF, **scalars))[0] == "computed"


def test_a_bad_weight_comes_before_a_bad_input_and_a_leak():
    weights = {"experts.scale": ones_but(1, math.inf)}
    assert decide(moe([0, 1, 2], [0, 3], weights, activation_scale="batch"))[0] == "bad_weight"


@pytest.mark.parametrize(
    ("expert", "value", "divides", "blamed"),
    [(2, 0, True, True), (2, 0, False, False), (5, 0, True, False), (3, math.nan, False, True)],
)
def test_a_scale_is_blamed_if_a_bad_row_used_it(expert, value, divides, blamed):
    weights = {"experts.scale": ones_but(expert, value)}
    cause, text = decide(moe([1], weights=weights, divisors=["experts.scale"] * divides))
    assert (cause == "bad_weight", f"for expert {expert}." in text) == (blamed, blamed)
    assert "row 1 went to experts 2, 3" in text


def test_a_local_scale_is_named_by_its_global_expert():
    weights = UPPER_HALF | {"experts.scale": ones_but(1, math.nan, size=4)}
    cause, text = decide(moe([2], weights=weights, expert_parallel=True, local_experts=4))
    assert (cause, "scale is non-finite for expert 5." in text) == ("bad_weight", True)


def test_zero_block_scales_unread_scales_and_a_masking_bias_are_innocent():
    weights = {
        "experts.2.w2_weight_scale": torch.zeros(4, 4).to(torch.float8_e4m3fn),
        "experts.unfilled_scale": torch.full((8,), math.nan),
        routing.BIAS: ones_but(7, -math.inf),
    }
    snapshot = moe([1], weights=weights, unread=["experts.unfilled_scale"], has_bias=True)
    assert decide(snapshot)[0] == "computed"


@pytest.mark.parametrize(
    ("logit", "bias", "words"),
    [(-20, 12, "beside a bias of 12"), (-200, 0, "score is 0"), (-20, 0, None), (-5, 12, None)],
)
def test_vanishing_routing_weights_are_shown_and_are_no_leak(logit, bias, words):
    weights, logits = {routing.BIAS: torch.full((8,), float(bias))}, torch.full((4, 8), logit)
    cause, text = decide(
        moe([0, 1, 2], [3], weights, logits, has_bias=True, activation_scale="static")
    )
    assert cause == ("computed" if words else "padding_leak")
    assert ("routing weights of rows 0-2 vanish" in text and words in text) == bool(words)


def test_an_expert_that_ties_for_the_last_place_counts_and_a_nan_row_has_none():
    logits = torch.tensor([[3, 1, 1, 0, 0, 0, 0, 0], [math.nan] * 8])
    assert routing.experts_of_bad_rows(moe([0, 1], logits=logits)) == {0: [0, 1, 2], 1: []}


@pytest.mark.parametrize(
    "scalars", [{"top_k": 99}, {"groups": 3}, {"top_k": "2"}, {"scoring": "x"}]
)
def test_settings_that_do_not_fit_make_the_reference_unavailable(scalars):
    with pytest.raises(UnavailableError):
        routing.route(moe([0], **scalars), torch.tensor([0]))


@pytest.mark.slow
@pytest.mark.parametrize(("scoring", "has_bias"), [("sigmoid", True), ("softmax", False)])
def test_routing_in_groups_agrees_with_vllm(scoring, has_bias):
    router = pytest.importorskip("vllm.model_executor.layers.fused_moe.router.grouped_topk_router")
    generator = torch.Generator().manual_seed(0)
    logits, bias = torch.randn(50, 32, generator=generator), torch.rand(32, generator=generator)
    with torch.compiler.set_stance("force_eager"):
        weights, ids = router.grouped_topk(
            logits, logits, 4, True, 8, 3, scoring, 2.5, bias if has_bias else None
        )
    scalars = {"top_k": 4, "groups": 8, "top_groups": 3, "routed_scaling_factor": 2.5}
    snapshot = moe(
        [], (), {routing.BIAS: bias}, logits, scoring=scoring, has_bias=has_bias, **scalars
    )
    ours = routing.route(snapshot, torch.arange(50))
    spread = torch.zeros(50, 32).scatter
    torch.testing.assert_close(spread(1, ours.ids, ours.weights), spread(1, ids.long(), weights))


@pytest.mark.parametrize(
    ("is_watched", "logits", "cause"),
    [(True, 1.0, "bad_input"), (False, 1.0, "unknown"), (True, math.nan, "computed")],
)
def test_a_combined_output_is_this_ranks_fault_only_if_its_routing_was_bad(
    is_watched, logits, cause
):
    scalars = {"combines_ranks": True, "experts_watched": is_watched}
    assert decide(moe([1], logits=torch.full((4, 8), logits), **scalars))[0] == cause
