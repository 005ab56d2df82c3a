"""Below the module: the ATen operation that made the NaN, and its replay."""

import dataclasses
import inspect
import math
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Distribution

import nanprobe
from nanprobe.incident.snapshot_file import read_snapshot, write_snapshot
from tests.engines.pytorch.toys import Apply, trace, verdicts
from tests.helpers import cli_json, embedded_record, evidence, run_cli

LEVELS = pytest.mark.parametrize("level", ["standard", "deep"])


class Mixer(nn.Module):
    """Attention by hand, under no telling name."""

    def __init__(self, gain=1.0, keep=None):
        super().__init__()
        self.a, self.b, self.gain = nn.Linear(8, 8), nn.Linear(8, 8), gain
        self.register_buffer("keep", torch.ones(4, 4).tril().bool() if keep is None else keep)

    def forward(self, x):
        scores = (self.a(x) * self.gain) @ (self.b(x) * self.gain).mT
        return scores.masked_fill(~self.keep, -math.inf).softmax(-1) @ x


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


@LEVELS
def test_the_operation_is_named_with_its_line_and_a_mask_is_passed_over(tmp_path, level):
    model = nn.Sequential(Mixer(), Mixer(gain=1000), Mixer()).half()
    [incident] = trace(tmp_path, model, torch.randn(2, 4, 8).half(), level=level)
    assert verdicts([incident]) == [("1", "overflow")]
    place = f"tests/engines/pytorch/test_operations.py:{line_of(Mixer, 'scores =')}"
    assert f"aten.bmm, at {place}: scores = (self.a(x)" in evidence(incident)
    saved = nanprobe.open_incident(tmp_path)
    assert all(saved.tensors[name].isfinite().all() for name in ("self", "mat2"))
    assert torch.equal(saved.tensors["self"] @ saved.tensors["mat2"], saved.tensors["output"])


@LEVELS
def test_a_fully_masked_row_in_float32(tmp_path, level):
    model = nn.Sequential(Mixer(), Mixer(keep=torch.ones(4, 4).tril(-1).bool()))
    [incident] = trace(tmp_path, model, torch.randn(2, 4, 8), level=level)
    assert verdicts([incident]) == [("1", "masked_row")]


@LEVELS
def test_a_nan_that_is_thrown_away_is_not_the_origin(tmp_path, level):
    model = Apply(lambda x: torch.where(x > 0, math.nan, x.sqrt().nan_to_num() / (x - x)))
    [incident] = trace(tmp_path, model, -torch.ones(2, 4), level=level)
    assert "aten.div" in evidence(incident)


CALLS = {
    "cast": (lambda x: (x * 1e6).half(), torch.float32, "overflow"),
    "exp": (lambda x: (x.abs() * 1e4).exp(), torch.float32, "overflow"),
    "bfloat16": (lambda x: x * 1e30 * 1e30, torch.bfloat16, "overflow"),
    "in_place": (lambda x: (x * 1).mul_(torch.tensor(6e4)).mul_(99), torch.float16, "overflow"),
    "sum": (lambda x: (x * 0 + 3e4).sum(), torch.float16, "overflow"),
    "convolution": (
        lambda x: F.conv1d(x * 999, x.view(4, 1, 8)[:, [0] * 4] * 999),
        torch.float16,
        "overflow",
    ),
    "root": (lambda x: (-x.abs()).sqrt(), torch.float16, "computed"),
    "infinite_scalar": (lambda x: x * 0 * math.inf, torch.float32, "computed"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_an_operation_replays_with_no_model(tmp_path, name, mode):
    function, dtype, cause = CALLS[name]
    with mode():
        [incident] = trace(tmp_path, Apply(function), torch.randn(4, 8, dtype=dtype), level="deep")
    replayed = cli_json("replay", tmp_path)
    assert (incident["cause"], replayed["native"]) == (cause, "reproduced")
    [cures] = [each["cures"] for each in replayed["what_if"] if each["name"] == "wider_dtype"]
    assert cures == (cause == "overflow" and name != "exp")
    for suffix in ("md", "html"):
        assert run_cli("report", tmp_path, "-o", tmp_path / f"report.{suffix}").exit_code == 0


def test_a_script_reproduces_it_without_nanprobe(tmp_path):
    trace(tmp_path / "found", Mixer(gain=1000).half(), torch.randn(2, 4, 8).half(), level="deep")
    assert run_cli("replay", tmp_path / "found", "--script", tmp_path / "x.py").exit_code == 0
    assert "aten.bmm" in (text := (tmp_path / "x.py").read_text())
    assert "import nanprobe" not in text
    done = subprocess.run([sys.executable, tmp_path / "x.py"], capture_output=True, text=True)
    assert (done.returncode, "reproduced: output" in done.stdout) == (1, True), done.stderr


@pytest.mark.parametrize(
    "scalars",
    [
        {"op": "aten.from_file", "arguments": {"filename": "x"}},
        {"op": "mine.mul"},
        {"arguments": {"other": 1, "device": "meta"}},
        {"arguments": "text"},
        {"op": "aten.outer"},
        {"result": [], "axisless": 3},
    ],
)
def test_a_snapshot_can_only_choose_from_the_table(tmp_path, scalars):
    trace(tmp_path, Apply(lambda x: x * 6e4), torch.full((2, 4), 9.0).half(), level="deep")
    [path] = tmp_path.glob("*/snapshot.safetensors")
    snapshot = read_snapshot(path)
    changed = dataclasses.replace(snapshot, scalars=snapshot.scalars | scalars)
    write_snapshot(path, changed, embedded_record(path))
    replayed = cli_json("replay", path)
    assert (replayed["native"], replayed["reference"]) == ("unavailable", "unavailable")


def test_a_large_call_is_cut_down_to_a_part_that_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("NANPROBE_ARENA_SIZE", "1MiB")
    x = torch.ones(64, 256, 4).half()
    x[40, 7] = 300
    [incident] = trace(tmp_path, Apply(lambda x: x @ x.mT), x, level="deep")
    assert (incident["cause"], incident["snapshot"]["state"]) == ("overflow", "complete")
    assert "[64, 256, 256]" in evidence(incident)
    assert cli_json("replay", tmp_path)["native"] == "reproduced"


class Busy(nn.Module):
    """It has one side effect of each kind."""

    def __init__(self, log):
        super().__init__()
        self.norm, self.calls, self.log = nn.BatchNorm1d(4), 0, log
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, seen):
        self.calls += 1
        self.count += 1
        seen.append(x)
        self.log("called")
        return F.dropout(self.norm(x * random.random()), 0.1).abs().neg().sub(1).sqrt()


@pytest.mark.parametrize("way", ["list", "print", "write"])
def test_no_side_effect_is_repeated(tmp_path, capsys, monkeypatch, way):
    monkeypatch.setattr(Distribution, "_validate_args", True)

    def run(context):
        lines, seen = [], []
        model = Busy({"list": lines.append, "print": print, "write": sys.stdout.write}[way])
        torch.manual_seed(1)
        random.seed(1)
        with context(model):
            model(torch.randn(3, 4), seen)
        effects = model.calls, len(seen), lines, capsys.readouterr().out
        effects += torch.rand(1).item(), random.random(), Distribution._validate_args
        return effects, [each.tolist() for each in model.buffers()]

    assert run(lambda model: nanprobe.attach(model, tmp_path)) == run(lambda _: torch.enable_grad())
    [incident] = cli_json("list", tmp_path)
    assert ("aten.sqrt" in evidence(incident)) == (way != "write")


def test_a_module_that_cannot_be_run_again_is_followed_from_then_on(tmp_path):
    model = nn.Sequential(Apply(lambda x: x.sqrt() if x.sum().item() else x))
    first, second = trace(tmp_path, model, *[-torch.ones(2, 4)] * 3)
    assert "a second failure will name" in evidence(first)
    assert first["links"] == [{"relation": "explained_by", "incident": second["id"]}]
    assert ("aten.sqrt" in evidence(second), second["repeats"]["count"]) == (True, 1)


def test_a_call_that_overwrote_its_input_is_not_run_again_on_that(tmp_path):
    model = Apply(lambda x: x.add_(3.5e4) * 2)
    [incident] = trace(tmp_path, model, torch.ones(2, 4).half())
    assert "it overwrites its own input" in evidence(incident)
    assert "aten.add" not in evidence(incident)


def test_a_hook_that_changes_a_modules_input_acts_once_when_it_is_run_again(tmp_path):
    model = nn.Sequential(Apply(lambda x: x * 300))
    model[0].register_forward_pre_hook(lambda _, given: given[0] * 300)
    [incident] = trace(tmp_path, model, torch.ones(2, 4).half())
    assert "x * 300))" in evidence(incident)


@pytest.mark.slow
def test_a_long_loop_is_given_up_on_and_torch_compile_still_works(tmp_path):
    def scan(x):
        for _ in range(100_000):
            x = x.sqrt()
        return x

    [incident] = trace(tmp_path, Apply(scan), -torch.ones(1, 1))
    assert "it has too many operations" in evidence(incident)
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda each, _: graphs.append(each) or each)(
        torch.ones(1)
    )
    assert len(graphs) == 1


def test_nothing_is_run_again_when_torch_compile_is_off(tmp_path):
    model, seen = Busy(len), []
    with torch.compiler.set_stance("force_eager"), nanprobe.attach(model, tmp_path) as tracer:
        model(torch.randn(3, 4), seen)
    assert (model.calls, len(seen), len(tracer.incidents)) == (1, 1, 1)


def test_a_custom_operation_is_named_and_never_run_twice(tmp_path):
    calls = []

    @torch.library.custom_op("nanprobe_tests::spoil", mutates_args=())
    def spoil(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * math.nan

    spoil.register_fake(torch.empty_like)
    *_, incident = trace(tmp_path, Apply(spoil), *[torch.ones(2, 4)] * 2)
    assert (len(calls), "nanprobe_tests.spoil" in evidence(incident)) == (2, True)
    assert "not in nanprobe's table" in cli_json("replay", incident["path"])["conclusion"]
