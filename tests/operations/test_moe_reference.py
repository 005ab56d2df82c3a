"""The reference for an MoE layer, on unquantised experts. The layouts have their own tests."""

import dataclasses
import math

import pytest
import torch

from nanprobe.diagnosis import Sighting, diagnose
from nanprobe.errors import UnavailableError
from nanprobe.reference import agreement
from tests.operations import cases
from tests.operations.cases import compared, computed, edited

ROWS = range(12)
SHARED = {
    "shared_experts.layers": ["up", "down"],
    "shared_experts.function": {"name": "relu2"},
    "shared_experts.up.layout": "plain",
    "shared_experts.down.layout": "plain",
}


def with_bad_rows(snapshot, *rows, name="output", value=math.nan):
    snapshot.tensors[name].tensor[list(rows)] = value
    return dataclasses.replace(snapshot, bad_rows=list(rows))


def with_shared(snapshot, gain=1):
    x = snapshot.tensors["input"].tensor
    up, down = (torch.randn(shape).mul(gain).to(x.dtype) for shape in ((8, 32), (32, 8)))
    weights = {"shared_experts.up.weight": up, "shared_experts.down.weight": down}
    result = (x.float() @ up.float().T).relu().square() @ down.float().T
    saved = {name: cases.Saved(each, "weight") for name, each in weights.items()}
    return edited(snapshot, SHARED, shared_output=result.to(x.dtype), **saved)


def test_routed_and_shared_experts_are_each_compared():
    snapshot = with_shared(cases.moe()[0])
    assert agreement.measure(snapshot, ROWS).error < 0.005
    snapshot.tensors["shared_output"].tensor[4] *= 1.1
    result = agreement.measure(snapshot, ROWS)
    assert (result.where, result.rows_beyond) == ("shared_output, row 4", [4])


def test_a_rank_computes_only_the_experts_that_it_holds():
    snapshot, parts = cases.moe()
    away = [name for name in snapshot.tensors if name.startswith(("experts.0", "experts.1"))]
    places = torch.arange(8).sub(2).clamp(min=-1)
    scalars = {"expert_parallel": True, "local_experts": 6}
    rank = edited(snapshot, scalars, away, expert_map=places)
    torch.testing.assert_close(computed(rank), parts[:, 2:].sum(1))


def test_the_routing_that_the_kernel_was_given_counts_unless_it_is_the_fault():
    snapshot, parts = cases.moe()
    weights, ids = cases.shares(snapshot.tensors["router_logits"].tensor).topk(2)
    weights[0], weights[1], ids[2] = 2 * weights[0], math.nan, -1
    expected = parts.sum(1) * torch.tensor([2, 1, 0, *[1] * 9])[:, None]
    given = edited(snapshot, topk_ids=ids, topk_weights=weights)
    torch.testing.assert_close(computed(given), expected)


def test_a_deferred_output_is_unweighted_and_in_any_order():
    snapshot, parts = cases.moe(top_k=4)
    shares = cases.shares(snapshot.tensors["router_logits"].tensor, 4)
    slots = (parts / shares[..., None])[shares > 0].view(12, 4, 32).bfloat16()
    assert agreement.measure(edited(snapshot, output=slots), ROWS).error < 0.005
    slots[7, 2] = slots[7, 1]
    assert agreement.measure(edited(snapshot, output=slots), ROWS).rows_beyond == [7]


def test_rows_whose_experts_were_kept_are_judged_without_the_others():
    snapshot, parts = cases.moe()
    users = parts[:, 3].any(1)
    snapshot = edited(with_bad_rows(snapshot, *ROWS), without=["experts.3.w2"])
    result = compared(snapshot)
    assert 0 < result.bad_rows == int((~users).sum()) < 12
    assert result.verdict == "finite"
    assert result.notes[0].startswith(f"{result.bad_rows} of 12 bad rows were judged")

    only_users = dataclasses.replace(snapshot, bad_rows=users.nonzero()[:, 0].tolist())
    assert "experts were not kept" in compared(only_users).reason


@pytest.mark.parametrize(
    ("name", "index", "value", "stage"),
    [
        ("router_logits", 5, math.nan, "routing weights"),
        ("router_logits", 5, -200, "routing weights"),  # every score is 0, and so is their sum
        ("input", 5, math.nan, "gate_up_proj"),
        ("input", 5, 1e25, "activation"),
    ],
)
def test_the_first_intermediate_that_goes_bad(name, index, value, stage):
    snapshot = with_bad_rows(cases.moe()[0], 5)
    snapshot.tensors[name].tensor[index] = value
    result = compared(snapshot)
    assert (result.verdict, result.first_bad_stage) == ("non_finite", stage)
    assert result.relative_error < 0.005


def test_shared_experts_of_an_unknown_form_stop_only_the_rows_that_they_spoiled():
    snapshot = edited(with_shared(cases.moe()[0]), {"shared_experts.function": None})
    snapshot = with_bad_rows(snapshot, 7, name="shared_output")
    assert compared(snapshot).reason.startswith("for the shared experts")
    result = compared(with_bad_rows(snapshot, 2))
    assert (result.verdict, result.rows) == ("finite", 1)
    assert "for the shared experts" in result.notes[0]


@pytest.mark.parametrize(("gain", "cause"), [(1, "computed"), (300, "overflow")])
def test_an_overflow_in_the_shared_experts_is_told_from_a_stray_inf(gain, cause):
    snapshot = with_shared(cases.moe(dtype=torch.float16)[0], gain)
    snapshot = with_bad_rows(snapshot, 2, name="shared_output", value=math.inf)
    finding = diagnose(Sighting(False, None), snapshot)
    assert finding.cause == cause
    assert ("shared experts' activation reaches" in " ".join(finding.evidence)) == (gain > 1)


def test_a_few_bytes_cannot_ask_for_a_huge_intermediate():
    ids, weights = (
        torch.ones(1, dtype=x).expand(12, 1 << 20) for x in (torch.int32, torch.float32)
    )
    assert (
        "too large" in compared(edited(cases.moe()[0], topk_ids=ids, topk_weights=weights)).reason
    )


@pytest.mark.parametrize(
    ("scalars", "reason"),
    [
        ({"layout": "unknown"}, "the layout of the weights of Made up is not known"),
        ({"combines_ranks": True}, "the work of other ranks"),
        ({"activation": "os.system"}, "no reference for the activation os.system"),
        ({"scoring": "unknown"}, "no reference for the scoring"),
        ({"rebalanced": True}, "experts are rebalanced"),
        ({"activation_scale": "row"}, "not known with quantised activations"),
        ({"arguments": 7}, "do not fit together"),
        ({"top_k": 10**9}, "do not fit together"),
    ],
)
def test_what_cannot_be_computed_says_why(scalars, reason):
    snapshot = edited(cases.moe()[0], scalars)
    assert reason in compared(snapshot).reason
    with pytest.raises(UnavailableError, match=reason):
        agreement.measure(snapshot, ROWS)
