"""What `measure` lets pass, and what it does not."""

import math

import pytest
import torch

from nanprobe.errors import UnavailableError
from nanprobe.operations.dense.reference import feed_forward
from nanprobe.operations.moe import routing
from nanprobe.reference.agreement import measure
from tests.operations import cases
from tests.operations.cases import FP8, compared, edited


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16"), (FP8, "FP8")]
)
def test_rounded_probabilities_use_under_half_of_the_tolerance(dtype, name):
    snapshot = cases.mla_decode([(1, 2000), (1, 300), (1, 9)], 8, 512, 64, dtype)
    result = measure(snapshot, range(3))
    print(result)  # for the table in docs/reference/references.md
    assert result.format == name
    assert 0 < result.error < result.tolerance / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_a_page_of_another_request_is_caught(dtype):
    snapshot = cases.mla_decode([(1, 60), (1, 60)], dtype=dtype)
    table = snapshot.tensors["block_table"].tensor
    table[1, 2] = table[0, 2]
    assert measure(snapshot, range(2)).rows_beyond == [1]


def test_one_wrong_head_is_not_averaged_away():
    snapshot = cases.mla_decode([(40, 20)], heads=32)
    snapshot.tensors["output"].tensor[17, 5] *= 1.2
    result = compared(snapshot)
    assert (result.verdict, result.rows, result.bad_rows) == ("finite", 40, 0)
    assert result.relative_error < result.agreement.tolerance / 2
    assert (result.agreement.where, result.agreement.rows_beyond) == (
        "output, row 17, head 5",
        [17],
    )


def test_a_norm_that_reads_the_unrounded_residual_raises_no_alarm():
    scalars = {"layers": ["up", "down"], "function": {"name": "silu_and_mul"}}
    scalars |= {"input_is": "residual", "norm": {"name": "rms_norm", "eps": 0, "path": "norm"}}
    weights = {}
    for name, inputs in (("up", 256), ("down", 128)):
        scalars[f"{name}.layout"] = "nvfp4.plain"
        weights[f"{name}.weight"] = torch.randint(256, (256, inputs // 2), dtype=torch.uint8)
        weights[f"{name}.weight_scale"] = torch.ones(256, inputs // 16).to(FP8)
        weights[f"{name}.weight_global_scale"] = torch.tensor([0.02])
        weights[f"{name}.input_global_scale_inv"] = torch.tensor([168.0])
    residual = torch.randn(4096, 256)
    stored = residual.bfloat16()
    snapshot = cases.snapshot_of("mlp", scalars, weights, output=stored * 0, input=stored)
    normed = torch.nn.functional.rms_norm(residual, [256]).bfloat16().float()
    output = feed_forward(snapshot, "", normed)["output"].bfloat16()
    result = measure(edited(snapshot, output=output), range(4096))
    print(result)  # for the table in docs/reference/references.md
    assert 0.15 < result.error < 0.7 * result.tolerance
    assert len(measure(edited(snapshot, output=output * 0), range(9)).rows_beyond) == 9


def test_a_wrong_log_sum_exp_is_caught():
    q, starts = torch.randn(6, 2, 8), torch.tensor([0, 6])
    scores = torch.einsum("qhd,khd->qhk", q, q) * 0.2
    tensors = {"output": torch.einsum("qhk,khd->qhd", scores.softmax(2), q), "q": q, "k": q, "v": q}
    tensors |= {"lse": scores.logsumexp(2) / math.log(2)}
    scalars = {"softmax_scale": 0.2, "causal": False}
    snapshot = cases.snapshot_of(
        "mla_prefill", scalars, **tensors, cu_seqlens_q=starts, cu_seqlens_k=starts
    )
    assert measure(snapshot, range(6)).where.startswith("lse")
    assert not measure(snapshot, range(6)).agrees
    assert measure(edited(snapshot, {"lse_base": 2}), range(6)).agrees


def test_an_expert_that_is_left_out_is_caught_in_its_rows_only():
    snapshot, parts = cases.moe(rows=40, experts=16, top_k=8)
    output = (parts.sum(1) - parts[:, 3]).bfloat16()
    beyond = set(measure(edited(snapshot, output=output), range(40)).rows_beyond)
    users = set(parts[:, 3].any(1).nonzero()[:, 0].tolist())
    ties = routing.near_ties(snapshot, torch.arange(40)).nonzero()[:, 0].tolist()
    assert beyond == users - set(ties)
    assert len(beyond) > len(users) / 2


@pytest.mark.parametrize(("gap", "beyond", "compared_rows"), [(0.004, [], 11), (0.2, [0], 12)])
def test_another_choice_of_experts_passes_only_near_a_tie(gap, beyond, compared_rows):
    snapshot, _ = cases.moe()
    logits = snapshot.tensors["router_logits"].tensor
    logits[0] = torch.tensor([2, 1, 1 - gap, -1, -1, -1, -1, -1])
    snapshot = edited(snapshot, output=cases.computed(snapshot).bfloat16())
    assert measure(snapshot, range(12)).rows_compared == 12
    logits[0, 1:3] = logits[0, 1:3].flip(0)
    result = measure(snapshot, range(12))
    assert (result.rows_beyond, result.rows_compared) == (beyond, compared_rows)


def test_a_near_tie_between_groups_passes_too():
    snapshot = edited(cases.moe(rows=1)[0], {"groups": 2, "top_groups": 1})
    logits = snapshot.tensors["router_logits"].tensor
    logits[0] = torch.tensor([1, 0, -1, -2, 0.999, 0, -1, -2])
    snapshot = edited(snapshot, output=cases.computed(snapshot).bfloat16())
    logits[0, 4] = 1.001
    with pytest.raises(UnavailableError, match="near-tie"):
        measure(snapshot, [0])


def test_what_the_reference_lacks_raises_no_alarm_and_keeps_the_verdict():
    snapshot = edited(cases.moe()[0], {"unmodelled": ["LoRA adapters"]})
    snapshot.tensors["output"].tensor.mul_(2)
    with pytest.raises(UnavailableError, match="no model of LoRA adapters"):
        measure(snapshot, range(12))
    result = compared(snapshot)
    assert (result.verdict, result.agreement) == ("finite", None)
    assert "LoRA adapters" in result.notes[0]


def test_padding_and_rows_with_no_finite_value_are_not_counted():
    snapshot = cases.mla_decode([(3, 20)])
    snapshot.tensors["output"].tensor[0] = math.nan
    assert measure(snapshot, [2, 0, 1, 2, 99]).rows_compared == 2
    with pytest.raises(UnavailableError, match="none of the rows"):
        measure(snapshot, [])
