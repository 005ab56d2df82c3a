"""Finds the attention layers. Their bodies are opaque ops, so a probe there breaks no fusion."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm import masks, mla
from nanprobe.engines.vllm.kv_cache import PAGED_OPERANDS, LayerCache
from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.numerics.formats import FLOATS
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention, MLAAttention

_OPERANDS = OperandTable(
    [
        Operand("output", "output", layout.HEADS, layout.FINITE),
        *(Operand(name, "input", layout.HEADS, layout.FINITE) for name in ("q", "k", "v")),
        *PAGED_OPERANDS,
    ]
)


def watch(plan: Plan) -> None:
    """Layers of any other class are left for the inventory to list."""
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    for path, layer in plan.modules():
        if isinstance(layer, MLAAttention):
            with plan.seam(path):
                if mla.is_supported(plan, layer):
                    mla.watch(plan, path, layer)
                else:
                    _watch_whole_mla(plan, path, layer)
        elif isinstance(layer, Attention):
            with plan.seam(path):
                _watch_ordinary(plan, path, layer)


def _watch_ordinary(plan: Plan, path: str, layer: Attention) -> None:
    if layer.attn_type not in ("decoder", "encoder_only"):
        plan.skip(path, "the rows of an encoder or of cross-attention are not the batch's tokens")
        return
    site = Site(path, "attention", layer.attn_backend.get_name(), "attention", _OPERANDS)
    site.group, site.expects_poison = path, True
    plan.add(site)
    cache = LayerCache(plan, path, layer) if layer.attn_type == "decoder" else None
    site.writer = cache.site if cache else None
    if cache:
        plan.cache_checks.append(cache.check_pages)
    impl = layer.impl
    constants = {
        "softmax_scale": impl.scale,
        "causal": cache is not None,
        "head_size": layer.head_size,
        "sliding_window": layer.sliding_window,
        "soft_cap": getattr(impl, "logits_soft_cap", None),
        "has_alibi": getattr(impl, "alibi_slopes", None) is not None,
        "kv_cache_dtype": layer.kv_cache_dtype,
        "unmodelled": masks.unmodelled(plan.config, layer),
    }
    site.step_scalars = masks.by_step(plan.config, layer)
    if masks.weights(impl):
        site.weights = lambda _: masks.weights(impl)

    def probe(
        _: Any,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        *__: Any,
        **___: Any,
    ) -> None:
        if attn_metadata is None:  # profiling: no kernel runs, but the seam is shown to work
            site.probe({})
            return
        tensors = {"output": output, "q": query, "k": key, "v": value}
        scales = {f"{name}_scale": getattr(layer, f"_{name}_scale_float") for name in "qkv"}
        site.scalars = constants | scales
        if getattr(attn_metadata, "causal", None) is False:  # as for a draft of several tokens
            site.scalars["causal"] = False
        _check_output(plan, site, output)
        if cache:
            tensors |= cache.paged_operands(site)
        site.probe(tensors)

    observe(impl, "forward", after=probe)


def _watch_whole_mla(plan: Plan, path: str, layer: MLAAttention) -> None:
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
        _check_output(plan, site, output)
        site.probe({"output": output, "q": q, "k": k_c_normed, "v": k_pe})

    observe(layer, "forward_impl", after=probe)


def _check_output(plan: Plan, site: Site, output: torch.Tensor) -> None:
    """Fused with the next layer's quantiser, the kernel may write packed FP4."""
    if output.dtype not in FLOATS and site.scans_output:
        site.scans_output = False
        plan.skip("the output of attention", "it is packed FP4, which cannot hold a NaN")
