"""Norms, activations and dense layers, against the modules that they stand for."""

import dataclasses
import math

import pytest
import torch
from torch import nn

import nanprobe
from nanprobe.engines.common import formulas
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.reference.agreement import measure
from tests.operations.cases import FP8, compared, snapshot_of

WIDTH = 32


def check(module, run=None):
    for each in module.parameters():
        each.data.normal_()
    x = torch.randn(3, 5, WIDTH) * torch.tensor([0.01, 1, 9])[:, None, None]
    scalars, weights = {"function": formulas.describe(module)}, module.state_dict()
    snapshot = snapshot_of("module", scalars, weights, output=(run or module)(x).detach(), input=x)
    assert measure(snapshot, range(3)).error < 1e-4, module


def test_torchs_modules():
    norms = nn.LayerNorm(WIDTH, 0.01), nn.LayerNorm((5, WIDTH), bias=False), nn.RMSNorm(WIDTH)
    for module in (
        *norms,
        nn.SiLU(),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.ReLU(),
        nn.Tanh(),
        nn.Sigmoid(),
    ):
        check(module)


@pytest.mark.slow
def test_the_modules_of_transformers():
    from transformers.activations import ACT2FN
    from transformers.models.cohere.modeling_cohere import CohereLayerNorm
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.pytorch_utils import Conv1D

    names = "silu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu", "relu2"
    norms = (kind(WIDTH, 0.01) for kind in (LlamaRMSNorm, Gemma3RMSNorm, CohereLayerNorm))
    for module in (*(ACT2FN[name] for name in names), *norms, Conv1D(7, WIDTH)):
        check(module)

    class OddNorm(LlamaRMSNorm):
        __module__ = LlamaRMSNorm.__module__

        def forward(self, x):
            return super().forward(x) * 1.01

    assert formulas.describe(OddNorm(WIDTH)) is None


@pytest.mark.slow
def test_vllms_modules():
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation, layernorm

    def made(name, **settings):
        """These look their CUDA kernel up when they are built."""
        module = object.__new__(getattr(activation, name))
        nn.Module.__init__(module)
        vars(module).update(settings)
        return module

    plain = "SiluAndMul", "MulAndSilu", "GELU", "GELUTanh", "NewGELU", "FastGELU", "QuickGELU"
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        kinds = layernorm.RMSNorm, layernorm.GemmaRMSNorm, layernorm.LayerNorm
        for module in (
            *map(made, (*plain, "ReLUSquaredActivation")),
            made("GeluAndMul", approximate="tanh"),
            made("SiluAndMulWithClamp", swiglu_limit=3.0, alpha=1.5, beta=0.5),
            made("SwigluOAIAndMul", alpha=1.702, limit=7.0),
            made("SwigluStepAndMul", limit=2.0),
            made("SituAndMul", beta=4.0, linear_beta=5.0),
            *(kind(WIDTH, eps=0.01) for kind in kinds),
            layernorm.RMSNorm(WIDTH, has_weight=False),
        ):
            check(module, module.forward_native)


def test_a_subclass_is_not_taken_for_its_parent():
    class LayerNorm(nn.LayerNorm):
        pass

    x = torch.ones(2, WIDTH)
    scalars = {"function": formulas.describe(LayerNorm(WIDTH))}
    result = compared(snapshot_of("module", scalars, output=x.clone(), input=x))
    assert result.reason == "the formula of this module is not known"


def test_a_forward_that_reads_a_multiplier_is_not_a_plain_mlp():
    class Mlp(nn.Module):
        def forward(self, x):
            return self.drop(self.act(x)) * (self.multiplier or 1)

    mlp = Mlp()
    mlp.act, mlp.drop, mlp.multiplier = nn.SiLU(), nn.Dropout(), None
    assert formulas.uses_only(mlp, "forward", {"act"})
    mlp.multiplier = 0.5
    assert not formulas.uses_only(mlp, "forward", {"act"})


@pytest.mark.parametrize("inplace", [False, True])
def test_a_module_that_fails_under_attach_replays(tmp_path, inplace):
    model = nn.Sequential(nn.LayerNorm(WIDTH), nn.SiLU(inplace))

    def spoil(module, args, output):
        output[0, 0] = math.inf

    model[1].register_forward_hook(spoil)
    with torch.no_grad(), nanprobe.attach(model, directory=tmp_path, level="deep"):
        model(torch.randn(4, WIDTH))
    [path] = tmp_path.glob("*/snapshot.safetensors")
    result = compared(read_snapshot(path))
    if inplace:
        assert result.reason == "the call ran in place, and overwrote its input"
    else:
        assert (result.verdict, result.rows, result.agreement.agrees) == ("finite", 4, True)


def test_a_weight_that_was_left_out_is_not_taken_to_be_absent():
    x, scalars = torch.randn(2, WIDTH), {"function": formulas.describe(nn.LayerNorm(WIDTH))}
    snapshot = snapshot_of("module", scalars, output=x.clone(), input=x)
    assert compared(snapshot).verdict == "finite"
    assert compared(dataclasses.replace(snapshot, omitted=["the weights"])).verdict == "unavailable"


@pytest.mark.parametrize(
    ("kind", "weights", "verdict"),
    [
        ("static", {"input_scale": torch.zeros(1)}, "non_finite"),  # 0/0
        ("batch", {}, "non_finite"),  # the padding row is in the scale
        ("row", {}, "finite"),
    ],
)
def test_quantising_the_input_can_be_what_goes_bad(kind, weights, verdict):
    x = torch.tensor([[0, 1.0], [math.inf, 1]])
    weights = weights | {"weight": torch.ones(3, 2).to(FP8), "weight_scale": torch.ones(1)}
    scalars = {"layout": "fp8.plain", "activation_scale": kind}
    snapshot = snapshot_of(
        "quantized_linear", scalars, weights, [0], output=torch.ones(2, 3), input=x
    )
    result = compared(dataclasses.replace(snapshot, live_rows=1))
    assert result.verdict == verdict
    assert result.first_bad_stage == (None if verdict == "finite" else "quantised input")


def test_logits_are_compared_where_the_heads_rows_were_kept():
    x, head, bias = torch.randn(3, WIDTH), torch.randn(100, WIDTH), torch.randn(100)
    logits = ((x @ head.T + bias) / 5).tanh() * 5 * 0.5
    logits[:, 41] = -math.inf
    weights = {"lm_head.weight[40:]": head[40:60], "lm_head.bias[40:]": bias[40:60]}
    scalars = {"soft_cap": 5, "logit_scale": 0.5}
    snapshot = snapshot_of("logits", scalars, weights, output=logits, input=x)
    assert measure(snapshot, range(3)).error < 1e-5
    logits[1, 45] += 1
    assert measure(snapshot, range(3)).rows_beyond == [1]
