"""Dense MLPs: the only sites at `standard` that lie in compiled code.

A second reader inside one of vLLM's fusion patterns would stop the match. So the probe takes the
last GEMM's result before its all-reduce, never the activation, and never a norm's output that is
about to be quantised.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import nn

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm import inventory, linears, sharding
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.traced import GemmWatcher, NormWatcher
from nanprobe.incident.snapshot import Snapshot
from nanprobe.tracer import functions
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from vllm.model_executor.layers.linear import LinearBase

OPERANDS = OperandTable(
    [Operand("output", "output", rule=layout.FINITE), Operand("input", "input", rule=layout.FINITE)]
)
_LAST_LAYERS = ("down_proj", "fc2", "c_proj", "dense_4h_to_h", "fc_out")
# The norm before the MLP. Of those that a layer has, the first here is the last to run.
_NORMS = ("pre_feedforward_layernorm", "post_attention_layernorm", "norm")


def watch(plan: Plan) -> None:
    """A block of any other shape is left for the inventory to list."""
    for block in inventory.blocks(plan):
        if block.decoder_layer is not None and (ends := _first_and_last(block.module)):
            with plan.seam(block.path):
                _watch(plan, block.path, block.module, block.decoder_layer, *ends)


def _first_and_last(mlp: nn.Module) -> tuple[LinearBase, LinearBase] | None:
    from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

    named = {name: each for name, each in mlp.named_modules() if isinstance(each, LinearBase)}
    # Not by their order: the Transformers backend adds its fused first layer last.
    last = [
        each
        for name, each in named.items()
        if isinstance(each, RowParallelLinear) or name.startswith(_LAST_LAYERS)
    ]
    others = [each for each in named.values() if each not in last]
    return (others[0], last[0]) if others and len(last) == 1 else None


def _watch(
    plan: Plan, path: str, mlp: nn.Module, layer: nn.Module, first: LinearBase, last: LinearBase
) -> None:
    activation = type(getattr(mlp, "act_fn", None)).__name__
    is_gated = hasattr(mlp, "gate_up_proj") and activation == "SiluAndMul"
    is_plain = linears.is_unquantized(first) and linears.is_unquantized(last)
    operation = "gated_mlp" if is_gated and is_plain else "mlp"
    site = Site(path, "module", linears.kernel_name(last), operation, OPERANDS, group=path)
    site.scalars = linears.describe(mlp) | {"activation_scale": linears.activation_scale(first)}
    site.scalars |= linears.structure(mlp)
    site.scalars["unmodelled"] = ["LoRA adapters"] if plan.config.lora_config else []
    site.weights = lambda _: linears.parameters(mlp)
    plan.add(site, traced=True)

    down, up = GemmWatcher(last), GemmWatcher(first)
    down.site, up.held = site, down.held
    down.may_be_sharded = sharding.may_get_a_shard(plan, last)
    up.holds_input = linears.is_unquantized(first) or not plan.is_compiled
    name = next((each for each in _NORMS if hasattr(layer, each)), None)
    if name and not linears.is_unquantized(first):
        norm = getattr(layer, name)
        up.norm, up.holds_input = NormWatcher(norm), True
        function = functions.describe(norm)
        site.scalars["norm"] = function and function | {"path": name}
        site.value_names, site.refine = ("input_is",), functools.partial(_name_input, site)
        # The norm now lies inside the site, so its weight is a suspect too.
        site.weights = lambda _: linears.parameters(mlp) | linears.parameters(norm, name)


def _name_input(site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
    """A model may bypass the norm's `forward` for some batch sizes, so each call says which."""
    scalars = dict(snapshot.scalars)
    if scalars.pop("input_is"):
        scalars["input_is"] = "residual"
    else:
        del scalars["norm"]
    return site, replace(snapshot, scalars=scalars)
