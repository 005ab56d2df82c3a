"""The MoE seam, through the real probe and writer, in cases that the rig's kernels do not make."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nanprobe.device import layout
from nanprobe.device.link import HostLink
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.settings import Settings
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.tracer import Tracer
from tests.engines.vllm.support.moe_layer import WIDTH, Names, Runner, rows, watch
from tests.helpers import cli_json

ARENA = 1 << 20


@pytest.fixture
def step(tmp_path):
    def run(runner, given, live=None, site=None):
        """One step of one request. Returns its incident and snapshot, if it has any."""
        site = site or watch(runner)[0]
        settings = Settings(dir=tmp_path, arena_size=ARENA)
        capacity = [len(given)] * layout.SPACES
        tracer = Tracer(settings, HostLink(given.device), [site], capacity, Identity({}))
        lengths = np.array([live or len(given)])
        starts = [np.array([0, *lengths])] * layout.SPACES
        tracer.begin(StepBatch(["a"], lengths, lengths, np.ones(1, bool), len(given), starts))
        runner._forward_impl(given, given, None)
        tracer.close(30)
        if not tracer.incidents:
            return None, None
        [folder] = tracer.incidents
        return cli_json("show", folder), read_snapshot(folder / "snapshot.safetensors")

    return run


def bad_row(row):
    return lambda x: x.index_fill(0, torch.tensor([row]), math.nan)


def experts_in(snapshot):
    return {int(name.split(".")[1]) for name in snapshot.tensors if name.endswith(".w2_weight")}


def test_thousands_of_bad_rows_still_get_a_cause(step):
    runner = Runner(lambda x: x * math.nan, width=ARENA // (2 * WIDTH * 4) // 5)
    incident, snapshot = step(runner, rows(2000))
    assert (incident["cause"], experts_in(snapshot)) == ("computed", {0, 1, 2, 3})
    [note] = incident["snapshot"]["notes"]
    assert "Of 2,000 rows, only the experts of rows 0-2 were kept" in note


def test_a_row_whose_experts_do_not_fit_is_undecided(step):
    incident, _ = step(Runner(bad_row(3), width=ARENA // (2 * WIDTH * 4)), rows(4))
    assert incident["cause"] == "unknown"
    assert "experts.4.w2_weight" in incident["evidence"][-1]


def test_packed_weights_that_do_not_fit_leave_the_cause_decided(step):
    runner = Runner(bad_row(3), width=ARENA // (2 * WIDTH * 4))
    for weight in runner.routed_experts.parameters():
        weight.data = weight.data.int()
    incident, _ = step(runner, rows(4))
    assert (incident["cause"], incident["snapshot"]["state"]) == ("computed", "partial")


def test_an_unknown_layout_and_an_unknown_router_are_not_guessed(step):
    runner = Runner(bad_row(3), backend=Names.SOMETHING_NEW)
    runner.router = SimpleNamespace()
    incident, snapshot = step(runner, rows(4))
    assert (snapshot.scalars["layout"], snapshot.scalars["backend"]) == ("unknown", "SOMETHING_NEW")
    assert (incident["cause"], experts_in(snapshot)) == ("unknown", set())


def test_a_layer_that_cannot_be_described_is_still_watched(step):
    runner = Runner(bad_row(3))
    del runner.routed_experts.expert_map_manager, runner.routed_experts.top_k
    incident, snapshot = step(runner, rows(4))
    assert (incident["cause"], snapshot.scalars["layout"]) == ("unknown", "unknown")
    assert snapshot.tensors["output"].tensor[3].isnan().all()


@pytest.mark.parametrize(("value", "cause"), [(0, "computed"), (math.inf, "bad_input")])
def test_the_logits_vouch_for_an_input_that_was_overwritten(step, value, cause):
    given = rows(4)
    given[2, -1] = value
    incident, snapshot = step(Runner(lambda x: x.copy_(bad_row(2)(x))), given)
    assert (incident["cause"], "input" in snapshot.tensors) == (cause, False)


def test_the_kernel_that_a_fallback_class_picked_is_named(step):
    class Small:
        pass

    either = SimpleNamespace(_select_experts_impl=lambda: Small())
    runner = Runner(lambda x: (either._select_experts_impl(), bad_row(0)(x))[1])
    runner.routed_experts.quant_method.moe_kernel.fused_experts = either
    incident, _ = step(runner, rows(4))
    assert incident["origin"]["backend"] == "Small, unquantised TRITON"


def test_choosing_weights_only_makes_views_of_them(step):
    runner = Runner(bad_row(3))
    site = watch(runner)[0]
    _, snapshot = step(runner, rows(4), site=site)
    memory = {weight.untyped_storage().data_ptr() for weight in runner.parameters()}
    touched = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if torch.is_tensor(args[0]) and args[0].untyped_storage().data_ptr() in memory:
                touched.append(op)
            return op(*args, **(kwargs or {}))

    with Recorder():
        assert "experts.3.w2_weight" in site.weights(snapshot)
    assert {op.is_view for op in touched} == {True}


def test_garbage_past_the_live_rows_of_an_empty_buffer_raises_nothing(step):
    def kernel(x):
        buffer = torch.full_like(x, math.nan)
        buffer[:3] = x[:3]
        return buffer

    assert step(Runner(kernel), rows(8), live=3) == (None, None)


def test_the_padding_of_a_scale_raises_nothing(step):
    runner = Runner(torch.clone)
    runner.routed_experts.scale_workspace = torch.full((128, 4), math.nan)
    assert step(runner, rows(2)) == (None, None)
