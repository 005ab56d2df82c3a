"""Bad values that were there before: in buffers, in state, and from an earlier fault."""

import math
import types

import pytest
import torch
from torch import nn

import nanprobe
from tests.engines.pytorch.toys import Apply, poison, trace, verdicts
from tests.helpers import cli_json, evidence


@pytest.mark.parametrize("persistent", [True, False, None], ids=["saved", "unsaved", "attribute"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_buffer(tmp_path, persistent, value):
    inner, table = Apply(lambda x: x * inner.table), torch.tensor([1, value, 1, 1])
    if persistent is None:
        inner.table = table
    else:
        inner.register_buffer("table", table, persistent=persistent)
    [incident] = trace(tmp_path, nn.Sequential(nn.Linear(4, 4), inner), torch.randn(5, 4))
    assert verdicts([incident]) == [("1", "bad_weight")]
    assert "The buffer 1.table has 1" in evidence(incident)


def test_a_bad_buffer_that_is_not_read_is_not_blamed(tmp_path):
    model = Apply(lambda x: x * 6e4)
    model.register_buffer("least_so_far", torch.tensor(math.inf))
    assert verdicts(trace(tmp_path, model, torch.full((1, 4), 9.0).half())) == [
        ("Apply", "overflow")
    ]


def recur(x, state):
    state.h.mul_(state.gain).add_(x)
    return state.h * 1


@pytest.mark.parametrize(("start", "gain", "cause"), [(math.nan, 1, "cache"), (9, 6e4, "overflow")])
def test_state_that_is_written_in_place_was_bad_before_or_not(tmp_path, start, gain, cause):
    state = types.SimpleNamespace(h=torch.full((2, 4), start).half(), gain=gain)
    model = Apply(recur)
    with nanprobe.attach(model, tmp_path, "deep"):
        for _ in range(3):
            model(torch.ones(2, 4).half(), state)
    assert verdicts(cli_json("list", tmp_path)) == [("Apply", cause)]


def test_state_that_the_call_spoilt_itself_is_no_cache_fault(tmp_path):
    state, model = types.SimpleNamespace(h=torch.full((2, 4), 9.0).half(), gain=6e4), Apply(recur)
    with nanprobe.attach(model, tmp_path):
        model(torch.ones(2, 4).half(), state)
    incident = cli_json("show", tmp_path)
    assert (incident["cause"], "aten.mul_" in evidence(incident)) == ("overflow", True)


class Keeper(nn.Module):
    """It keeps its own state, in one of three ways."""

    def __init__(self, way):
        super().__init__()
        self.way, self.past = way, [torch.ones(2, 4).half()]
        self.register_buffer("h", torch.ones(2, 4).half())

    def forward(self, x):
        if self.way == "list":
            self.past[0] = self.past[0] * x
            return self.past[0] + 1
        self.h = self.h.mul_(x) if self.way == "in_place" else self.h * x
        return self.h + 1


@pytest.mark.parametrize("way", ["in_place", "replaced", "list"])
@pytest.mark.parametrize("is_planted", [False, True])
def test_a_modules_own_state_overflows_or_was_bad_before(tmp_path, way, is_planted):
    model, x = Keeper(way), torch.full((2, 4), 300.0).half()
    with nanprobe.attach(model, tmp_path):
        model(x)
        if is_planted:
            (model.past[0] if way == "list" else model.h)[0] = math.nan
        for _ in range(3):
            model(x)
    assert verdicts(cli_json("list", tmp_path)) == [
        ("Keeper", "cache" if is_planted else "overflow")
    ]


def test_another_bad_cache_straight_after_a_fault_is_no_victim(tmp_path):
    model = Apply(lambda x, state: recur(x.sqrt(), state))
    with nanprobe.attach(model, tmp_path, "deep"):
        model(-torch.ones(2, 4), types.SimpleNamespace(h=torch.ones(2, 4), gain=1))
        other = poison(math.nan)(torch.ones(2, 4))
        model(torch.ones(2, 4), types.SimpleNamespace(h=other, gain=1))
    assert [each["cause"] for each in cli_json("list", tmp_path)] == ["computed", "cache"]


def test_an_lstms_state_is_a_state_and_its_input_is_not(tmp_path):
    model, x = nn.LSTM(4, 4), torch.randn(3, 2, 4)
    with nanprobe.attach(model, tmp_path):
        _, (h, c) = model(x)
        model(x, (h, c * math.nan))
        model(x)
        model(x * math.nan, (h, c))
    assert verdicts(cli_json("list", tmp_path)) == [("LSTM", "cache"), ("LSTM", "bad_input")]


def test_a_cache_in_a_plain_list(tmp_path):
    def attend(x, past):
        past[0] = torch.cat([past[0], x], 1)
        return past[0].mean(1, keepdim=True)

    model = Apply(lambda x, past: model.inner(x, past))
    model.inner = Apply(attend)
    with nanprobe.attach(model, tmp_path):
        model(torch.ones(1, 1, 4), [torch.full((1, 3, 4), math.nan)])
    assert verdicts(cli_json("list", tmp_path)) == [("inner", "cache")]


def test_a_result_that_is_fed_back_is_a_victim_and_another_bad_input_is_not(tmp_path):
    model, x = nn.Sequential(nn.Identity(), Apply(torch.sqrt)), torch.tensor([[1.0, -1, 1]])
    with nanprobe.attach(model, tmp_path):
        model(model(model(x)).clone())
        model(x * math.nan)
    incidents = cli_json("list", tmp_path)
    assert verdicts(incidents) == [("1", "computed"), ("0", "bad_input")]
    assert [each["step"] for each in incidents] == [1, 4]


def test_statistics_that_a_fault_spoilt_are_its_victims(tmp_path):
    model = nn.Sequential(Apply(torch.sqrt), nn.BatchNorm1d(4))
    with nanprobe.attach(model, tmp_path):
        model(-torch.ones(2, 4))
        assert model.eval()(torch.ones(2, 4)).isnan().all()
    assert verdicts(cli_json("list", tmp_path)) == [("0", "computed")]


def test_a_model_that_is_meant_to_take_nan(tmp_path):
    model = nn.Sequential(Apply(torch.nan_to_num), nn.Linear(4, 4))
    assert trace(tmp_path, model, poison(math.nan)(torch.ones(2, 4))) == []


def test_one_weight_that_goes_bad_keeps_its_module(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with nanprobe.attach(model, tmp_path):
        model(torch.ones(2, 4))
        model[1].bias.data[0] = math.inf
        model(torch.ones(2, 4))
    [incident] = cli_json("list", tmp_path)
    assert (verdicts([incident]), incident["bad_weights"]) == ([("1", "bad_weight")], ["1.bias"])
    assert "1 of the model's 4 parameters went bad between two forwards" in evidence(incident)
