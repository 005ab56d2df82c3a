"""`nanprobe.attach` on plain torch models."""

import math
import re
import threading
from dataclasses import make_dataclass

import pytest
import torch
from torch import nn

import nanprobe
from tests.engines.pytorch.toys import Apply, poison, trace, unreadable_zero, verdicts
from tests.helpers import affected, cli_json, evidence, run_python


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_the_innermost_module_is_named_and_not_its_victims(tmp_path, dtype, value):
    inner = nn.Sequential(nn.Linear(8, 8), poison(value), nn.Linear(8, 8))
    model = nn.Sequential(nn.Linear(8, 8), inner, nn.LayerNorm(8)).to(dtype)
    [incident] = trace(tmp_path, model, torch.randn(3, 8, dtype=dtype))
    assert verdicts([incident]) == [("1.1", "computed")]
    assert (affected(incident), incident["last_clean_site"]) == (["1"], "1.0")


def test_execution_order_counts_and_not_definition_order(tmp_path):
    model = Apply(lambda x: model.a(model.b(x)))
    model.a, model.b = poison(math.nan), poison(math.nan)
    assert verdicts(trace(tmp_path, model, torch.randn(2, 4))) == [("b", "computed")]


@pytest.mark.parametrize(
    ("zero", "verdict"),
    [(lambda _: 0, ("Apply", "computed")), (unreadable_zero, ("b", "bad_input"))],
)
def test_a_fault_between_modules_is_their_parents_or_else_names_both(tmp_path, zero, verdict):
    model = Apply(lambda x: model.b(model.a(x) * zero(x) / 0))
    model.a, model.b = nn.Linear(4, 4), Apply(torch.nan_to_num)
    [incident] = trace(tmp_path, model, torch.randn(2, 4))
    assert (verdicts([incident]), incident["last_clean_site"]) == ([verdict], "a")


def test_a_linear_overflow_is_shown_in_a_wider_dtype(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).half()
    model[0].weight.data[2] = 300
    [incident] = trace(tmp_path, model, torch.full((2, 8), 100.0).half())
    assert verdicts([incident]) == [("0", "overflow")]
    assert "reaches 240,000" in evidence(incident)
    assert re.search(r"torch/nn/modules/linear.py:\d+: return F.linear", evidence(incident))
    assert "overflow" in cli_json("replay", tmp_path)["conclusion"]


@pytest.mark.parametrize("values", [torch.randn(2, 64) * 1000, torch.full((2, 64), 1000.0)])
def test_an_overflow_with_no_reference_is_told_by_its_magnitudes(tmp_path, values):
    model = nn.Sequential(*[Apply(lambda x: x * 4 + unreadable_zero(x)) for _ in range(6)])
    [incident] = trace(tmp_path, model, values.half())
    assert incident["cause"] == "overflow"


@pytest.mark.parametrize(("factor", "cause"), [(3, "overflow"), (math.nan, "bad_input")])
def test_a_residual_that_overflows_in_code_that_cannot_be_run_again(tmp_path, factor, cause):
    def forward(x):
        for block in model.blocks:
            x = x + factor * block(x) + unreadable_zero(x)
        return x

    model = Apply(forward)
    model.blocks = nn.ModuleList(Apply(torch.clone) for _ in range(10))
    [incident] = trace(tmp_path, model, torch.full((1, 4), 1.5).half())
    assert incident["cause"] == cause
    assert incident["origin"]["site"] == ("Apply" if cause == "overflow" else "blocks.1")
    assert ("between blocks.7 and blocks.8" in evidence(incident)) == (cause == "overflow")


def test_a_bad_weight_is_named(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].bias.data[2] = math.nan
    [incident] = trace(tmp_path, model, torch.randn(2, 4))
    assert verdicts([incident]) == [("1", "bad_weight")]
    assert "bias has 1 NaN" in evidence(incident)


def test_a_minus_inf_is_a_fault_once_it_reaches_a_linear(tmp_path):
    model = nn.Sequential(Apply(torch.log), nn.Linear(4, 4))
    assert trace(tmp_path, model[:1], torch.zeros(2, 4)) == []
    assert verdicts(trace(tmp_path, model, torch.zeros(2, 4))) == [("0", "computed")]


def test_a_second_argument_and_a_norms_statistics_are_examined(tmp_path):
    model = Apply(lambda x: model.norm(model.mix(x, x / x)))
    model.mix, model.norm = nn.Bilinear(4, 4, 4), nn.BatchNorm1d(4).eval()
    model.norm.running_var[1] = math.nan
    found = verdicts(trace(tmp_path, model, torch.zeros(2, 4), torch.ones(2, 4)))
    assert found == [("Apply", "computed"), ("norm", "bad_weight")]


@pytest.mark.parametrize("pack", [lambda *both: both, make_dataclass("Result", ["a", "b"])])
def test_a_nan_in_a_second_result(tmp_path, pack):
    model = Apply(lambda x: pack(x + 1, x / x))
    assert verdicts(trace(tmp_path, model, torch.zeros(2, 4))) == [("Apply", "computed")]


def test_steps_go_on_after_ctrl_c(tmp_path):
    def interrupted(x):
        if len(x) == 1:
            raise KeyboardInterrupt
        return x.sqrt()

    model = nn.Sequential(Apply(interrupted))
    with nanprobe.attach(model, tmp_path):
        with pytest.raises(KeyboardInterrupt):
            model(torch.ones(1, 4))
        model(torch.ones(2, 4))
        model(-torch.ones(2, 4))
    assert [each["step"] for each in cli_json("list", tmp_path)] == [3]


def test_an_op_in_place_is_not_cleared_or_blamed(tmp_path):
    model = nn.Sequential(Apply(torch.Tensor.log_))
    assert verdicts(trace(tmp_path, model, -torch.ones(2, 4))) == [("0", "unknown")]


def test_steps_are_top_level_forwards_and_repeats_are_counted(tmp_path):
    good, bad = torch.ones(2, 4), -torch.ones(2, 4)
    [incident] = trace(tmp_path, nn.Sequential(Apply(torch.sqrt)), good, good, bad, good, bad, bad)
    assert (incident["step"], incident["repeats"]["count"]) == (3, 2)


def test_masks_raise_no_alarm(tmp_path):
    def forward(x):
        mask = model.make_mask(x)
        weights = model.softmax(model.add_mask(x @ x.mT + mask))
        return model.encoder(weights @ x, mask)

    model = Apply(forward)
    model.make_mask = Apply(lambda x: nn.Transformer.generate_square_subsequent_mask(x.shape[1]))
    model.add_mask, model.softmax = nn.Dropout(0.0), nn.Softmax(-1)
    model.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert trace(tmp_path, model, torch.randn(2, 5, 8), level="deep") == []


def test_results_and_gradients_are_unchanged_and_nothing_is_left_behind(tmp_path):
    model, x = nn.Sequential(nn.Conv3d(2, 2, 1), nn.ReLU(inplace=True)), torch.randn(1, 2, 3, 3, 3)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    threads = threading.active_count()
    with nanprobe.attach(model, tmp_path):
        assert torch.equal(torch.autograd.grad(model(x).sum(), model[0].weight)[0], expected)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert threading.active_count() == threads
    model(x * math.nan)
    assert list(tmp_path.glob("*/incident.json")) == []


def test_the_models_own_error_passes_through_and_its_incident_is_kept(tmp_path):
    model = nn.Sequential(poison(math.nan), nn.Linear(5, 5))
    with pytest.raises(RuntimeError, match="shapes"), nanprobe.attach(model, tmp_path):
        model(torch.randn(2, 4))
    assert verdicts(cli_json("list", tmp_path)) == [("0", "computed")]


def test_a_compiled_model(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Apply(torch.sqrt), nn.Linear(4, 4))
    compiled = torch.compile(model, backend="aot_eager")
    with torch.no_grad():
        assert verdicts(trace(tmp_path, compiled, torch.randn(8, 4))) == [("1", "computed")]


def test_a_wrong_level_lists_the_choices(tmp_path):
    with pytest.raises(
        nanprobe.NanprobeError, match=r"level cannot be 'all'.*light, standard, deep"
    ):
        nanprobe.attach(nn.Linear(1, 1), tmp_path, level="all")


def test_neither_vllm_nor_triton_is_needed(tmp_path):
    code = """
import nanprobe, torch
model = torch.nn.Linear(2, 2)
with nanprobe.attach(model, sys.argv[1]):
    model(torch.full((1, 2), torch.nan))
"""
    done = run_python(code, tmp_path, without=["vllm", "triton", "transformers"])
    assert done.returncode == 0, done.stderr
    assert verdicts(cli_json("list", tmp_path)) == [("Linear", "bad_input")]
