"""Dense MLPs: the only sites at `standard` that lie in compiled code.

A second reader inside one of vLLM's fusion patterns would stop the match. So the probe takes the
last GEMM's result before its all-reduce, never the activation, and never a norm's output that is
about to be quantised.
"""

from collections.abc import Iterator
from typing import Any

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm import linears, moe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.traced import ForwardWatcher, GemmWatcher
from nanprobe.tracer import functions
from nanprobe.tracer.site import Site

OPERANDS = OperandTable(
    [Operand("output", "output", rule=layout.FINITE), Operand("input", "input", rule=layout.FINITE)]
)
_LAST_LAYERS = ("down_proj", "fc2", "c_proj", "dense_4h_to_h", "fc_out")
# The norm before the MLP. In a layer that has both, the second comes earlier.
_NORMS = ("pre_feedforward_layernorm", "post_attention_layernorm")


def watch(plan: Plan) -> None:
    modules = dict(plan.modules())
    for path, mlp in _dense_mlps(modules):
        with plan.seam(path):
            _watch(plan, path, mlp, modules[path.rpartition(".")[0]])


def _dense_mlps(modules: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for path, module in modules.items():
        is_mlp = path.endswith((".mlp", ".feed_forward", ".ffn"))
        if is_mlp and all(moe.runner_of(each) is None for each in module.modules()):
            yield path, module


def _watch(plan: Plan, path: str, mlp: Any, decoder_layer: Any) -> None:
    from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

    named = {name: each for name, each in mlp.named_modules() if isinstance(each, LinearBase)}
    layers = list(named.values())
    # Not by their order: the Transformers backend adds its fused first layer last.
    [last] = [
        each
        for name, each in named.items()
        if isinstance(each, RowParallelLinear) or name.startswith(_LAST_LAYERS)
    ]
    first = next(each for each in layers if each is not last)
    is_gated = hasattr(mlp, "gate_up_proj") and type(mlp.act_fn).__name__ == "SiluAndMul"
    operation = "gated_mlp" if is_gated and all(map(linears.is_unquantized, layers)) else "mlp"
    site = Site(path, "module", linears.kernel_name(last), operation, OPERANDS, group=path)
    site.scalars = linears.describe(mlp) | {"activation_scale": linears.activation_scale(first)}
    site.scalars |= linears.structure(mlp)
    site.scalars["unmodelled"] = ["LoRA adapters"] if plan.config.lora_config else []
    site.weights = lambda _: linears.parameters(mlp)
    plan.add(site, traced=True)

    down = GemmWatcher(last)
    down.site = site
    if linears.is_unquantized(first):
        up = GemmWatcher(first)
        up.held, up.holds_input = down.held, True
    elif name := next((each for each in _NORMS if hasattr(decoder_layer, each)), None):
        norm = getattr(decoder_layer, name)
        ForwardWatcher(norm).residual_to = down.held  # bad exactly when the norm's input is
        site.scalars["input_is"] = "residual"
        function = functions.describe(norm)
        site.scalars["norm"] = function and function | {"path": name}
        # The norm now lies inside the site, so its weight is a suspect too.
        site.weights = lambda _: linears.parameters(mlp) | linears.parameters(norm, name)
