"""Which tensor stands for a quantised MLP's input, however the model calls the norm before it."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from nanprobe.engines.common.compiled_hooks import GemmWatcher, NormWatcher
from nanprobe.engines.vllm.weights import linears

pytestmark = pytest.mark.slow


@dataclass
class Quantized:
    data: torch.Tensor


class Norm(nn.Module):
    def forward(self, x, residual=None):
        return x * 2 if residual is None else ((x + residual) * 2, x + residual)

    def forward_fused(self, x, residual):
        return Quantized(x), None, x + residual


# What each gives the MLP when x is 1 and the residual is 2; and what stands for that.
CALLS = {
    "add-and-norm": (lambda norm, x, residual: norm(x, residual)[0], 3, True),
    "one tensor": (lambda norm, x, residual: norm(x + residual), 3, True),
    "fused with the quantiser": (lambda norm, *given: norm.forward_fused(*given)[0], 3, True),
    "bypassed": (lambda norm, x, residual: (x + residual) * 2, 6, False),
    "scaled afterwards": (lambda norm, x, residual: norm(x, residual)[0] * 3, 18, False),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_the_norms_input_is_held_only_if_its_output_went_in(call, is_compiled):
    def linear():
        return SimpleNamespace(quant_method=SimpleNamespace(apply=lambda *_: torch.ones(1, 4)))

    norm, first, last, probes = Norm(), linear(), linear(), []
    up, down = GemmWatcher(first), GemmWatcher(last)
    up.norms, up.holds_input, up.held = NormWatcher(), True, down.held
    up.norms.add(norm)
    down.site = SimpleNamespace(probe=lambda tensors, _, values: probes.append((tensors, values)))
    through_norm, value, is_residual = CALLS[call]

    def layer(x, residual):
        return down(last, up(first, through_norm(norm, x, residual)))

    run = torch.compile(layer, backend="eager", fullgraph=True) if is_compiled else layer
    torch.compiler.reset()
    run(torch.ones(1, 4), torch.full((1, 4), 2.0))
    [(tensors, values)] = probes
    assert (tensors["input"].unique().tolist(), values) == ([value], [is_residual])
    assert up.norms.held.items == down.held.items == []


def test_a_models_own_subclass_of_the_unquantised_method_is_unquantised():
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.quantization.modelopt import ModelOptLinearMethod

    own = type("LowLatencyLinearMethod", (UnquantizedLinearMethod,), {})
    found = [
        linears.is_unquantized(SimpleNamespace(quant_method=object.__new__(kind)))
        for kind in (own, ModelOptLinearMethod)
    ]
    assert found == [True, False]
