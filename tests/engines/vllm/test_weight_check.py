import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from nanprobe.engines.common.weight_scan import Scanner
from nanprobe.engines.vllm.weights import check
from nanprobe.engines.vllm.weights.check import weights_of
from tests.engines.vllm.support.moe_layer import EXPERTS, Experts, Names


class Worker:
    def __init__(self, load_format="auto"):
        self.model, self.events = nn.Linear(4, 4).requires_grad_(False), []
        self.vllm_config = SimpleNamespace(load_config=SimpleNamespace(load_format=load_format))
        for name in ("sleep", "discard", "wake_up", "reload_weights", "finish_weight_update"):
            setattr(self, name, lambda *_, **__: None)
        self.start_weight_update = self.model.weight.zero_

    def get_model(self):
        return self.model

    def follow(self):
        check.follow(self, lambda *event: self.events.append(event))
        return self


def holding(module, **tensors):
    for name, tensor in tensors.items():
        module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return module


def test_sleeping_weights_are_not_read():
    worker = Worker().follow()
    worker.sleep(level=1)
    worker.model.weight.fill_(math.nan)
    worker.wake_up(tags=["kv_cache"])
    assert worker.events == []
    worker.wake_up(["weights"])
    assert worker.events == [("bad_weight", "after waking up: weight is non-finite")]


@pytest.mark.parametrize("lose", [lambda w: w.sleep(2), lambda w: w.discard(("weights",))])
def test_discarded_weights_may_be_zero_until_the_reload(lose):
    worker = Worker().follow()
    lose(worker)
    worker.model.weight.zero_()
    worker.wake_up()
    assert worker.events == []
    worker.reload_weights()
    assert worker.events == [("bad_weight", "after a reload: weight has turned to zeros")]


def test_an_update_in_chunks_is_checked_at_its_end():
    worker = Worker().follow()
    worker.start_weight_update()
    worker.wake_up()
    assert worker.events == []
    worker.finish_weight_update()
    assert len(worker.events) == 1


@pytest.mark.parametrize(("load_format", "count"), [("auto", 1), ("dummy", 0)])
def test_dummy_weights_are_not_checked(load_format, count):
    worker = Worker(load_format)
    worker.model.bias.fill_(math.inf)
    assert len(worker.follow().events) == count


def test_what_only_looks_bad_is_passed_over():
    garbage = torch.full((4, 4), 0xFF, dtype=torch.uint8)
    model = holding(
        nn.Module(),
        bias=torch.zeros(4),
        sinks=torch.full((4,), -math.inf),
        weight=garbage,
        weight_scale=garbage.view(torch.float8_e4m3fn),
        input_scale=torch.zeros(1),
        elsewhere=torch.empty(4, device="meta"),
    )
    model.quant_method = type("MarlinNvFp4LinearKernel", (), {})()
    model.input_scale.retired = True
    model.experts = holding(Experts(Names.TRITON, 8), w2_input_global_scale=torch.zeros(EXPERTS))
    assert Scanner().run(weights_of(model)).faults == []


def test_a_zero_scale_of_the_kv_cache():
    model = nn.ModuleDict({"attn": nn.Module()})
    model.attn.register_buffer("_k_scale", torch.tensor(0.0))
    assert Scanner().run(weights_of(model)).faults == ["attn._k_scale is zero"]


def test_the_parameter_that_a_cache_scale_was_copied_from_may_be_lost():
    model, scanner = holding(nn.Module(), k_scale=torch.ones(1)), Scanner()
    model.register_buffer("_k_scale", torch.ones(1))
    scanner.run(weights_of(model))
    model.k_scale.zero_()
    assert scanner.run(weights_of(model)).faults == []


def test_the_time_limit_leaves_the_largest_tensors_unread(monkeypatch):
    clock = iter(range(10))
    monkeypatch.setattr(
        "nanprobe.engines.common.weight_scan.time", SimpleNamespace(monotonic=clock.__next__)
    )
    model = holding(nn.Module(), large=torch.full((9,), math.nan), small=torch.full((1,), math.nan))
    report = Scanner(seconds=1.5).run(weights_of(model))
    assert (report.faults, report.unread) == (["small is non-finite"], 1)


@pytest.mark.parametrize("is_configured", [False, True])
def test_an_mx_scale_is_read_as_e8m0_whatever_its_dtype_says(is_configured):
    scales = torch.full((EXPERTS, 4, 4), 127, dtype=torch.uint8)  # 1.0, and E4M3's NaN
    experts = holding(Experts(None, 8), w2_weight_scale=scales.view(torch.float8_e4m3fn))
    config = SimpleNamespace(weight_quant_dtype="mxfp4", w2_scale=experts.w2_weight_scale)
    experts.quant_method = SimpleNamespace(
        moe_quant_config=config if is_configured else None, mxfp4_backend=Names.SOMETHING_NEW
    )
    model = nn.ModuleDict({"experts": experts})
    assert Scanner().run(weights_of(model)).faults == []
    scales[2, 1, 1] = 255
    experts.w2_weight.data[2, 0, 0] = math.nan  # or an unread scale would go unreported
    assert (
        "experts.w2_weight_scale is non-finite for expert 2"
        in Scanner().run(weights_of(model)).faults
    )
