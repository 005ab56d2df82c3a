"""Finds the attention layers. Their bodies are opaque ops, so a probe there breaks no fusion."""

from typing import Any

import torch

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm import mla
from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.tracer.site import Site

_OPERANDS = OperandTable(
    [
        Operand("output", "output", layout.HEADS, layout.FINITE),
        *(Operand(name, "input", layout.HEADS, layout.FINITE) for name in ("q", "k", "v")),
    ]
)


def watch(plan: Plan) -> None:
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    for path, layer in plan.modules():
        if isinstance(layer, MLAAttention):
            with plan.seam(path):
                if mla.is_supported(plan, layer):
                    mla.watch(plan, path, layer)
                else:
                    _watch_whole_mla(plan, path, layer)
        elif isinstance(layer, Attention):
            plan.skip(path, "only MLA attention has a probe")


def _watch_whole_mla(plan: Plan, path: str, layer: Any) -> None:
    """Sparse and context-parallel MLA have partial results that may be unwritten by design."""
    site = Site(path, "attention", layer.attn_backend.get_name(), "opaque_attention", _OPERANDS)
    site.group, site.expects_poison, site.unkept = path, True, ("kv_cache",)
    plan.add(site)

    def probe(
        output: torch.Tensor,
        q: torch.Tensor,
        k_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        *_: Any,
        **__: Any,
    ) -> None:
        site.probe({"output": output, "q": q, "k": k_c_normed, "v": k_pe})

    observe(layer, "forward_impl", after=probe)
