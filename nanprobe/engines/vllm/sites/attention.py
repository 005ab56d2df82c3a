"""Ordinary attention. A layer's body is an opaque op, so a probe there breaks no fusion."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import kernel_settings
from nanprobe.engines.vllm.sites.kv_cache import LayerCache
from nanprobe.numerics.formats import FLOATS
from nanprobe.operations.attention import ATTENTION
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention

_CAUSAL_LAYERS = ("Attention", "EncoderOnlyAttention")
_OWN_PAGE_ORDER = ("ROCM_ATTN",)


def watch(plan: Plan) -> None:
    """Add sites for the attention layers. The inventory lists those of an unknown class."""
    from vllm.model_executor.layers.attention import Attention

    for path, layer in plan.modules():
        if isinstance(layer, Attention):
            with plan.seam(path):
                _watch_ordinary(plan, path, layer)


def _watch_ordinary(plan: Plan, path: str, layer: Attention) -> None:
    if layer.attn_type not in ("decoder", "encoder_only"):
        plan.skip(path, "the rows of an encoder or of cross-attention are not the batch's tokens")
        return
    # A backend that joins two hands most steps to the causal one, which has the layer's settings.
    impl: Any = getattr(layer.impl, "causal_impl", layer.impl)
    cache = LayerCache(plan, path, layer) if layer.attn_type == "decoder" else None
    site = Site(
        path,
        ATTENTION,
        layer.attn_backend.get_name(),
        step_scalars=_scalars_by_step(plan.config, layer),
        weights=(lambda _: _weights(impl)) if _weights(impl) else None,
        expects_poison=True,
        group=path,
        writer=cache.site if cache else None,
    )
    plan.add(site)
    if cache:
        plan.add(cache.site)
        plan.cache_checks.append(cache.check_pages)
    constants = {
        "softmax_scale": impl.scale,
        "causal": cache is not None,
        "head_size": layer.head_size,
        "sliding_window": layer.sliding_window,
        "soft_cap": getattr(impl, "logits_soft_cap", None),
        "has_alibi": getattr(impl, "alibi_slopes", None) is not None,
        "kv_cache_dtype": layer.kv_cache_dtype,
        "unmodelled": _unmodelled(plan.config, layer),
    }

    read_settings = kernel_settings.of_ordinary(site.backend)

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
        settings = read_settings(impl, attn_metadata)
        constants.update(settings.constants)
        scalars = constants | scales
        if (causal := getattr(attn_metadata, "causal", None)) is False:  # as for a block of drafts
            scalars["causal"] = False
        elif isinstance(causal, Tensor):  # as in a diffusion model
            scalars["unmodelled"] = ["a mask for each request"]
        check_output(plan, site, output)
        if cache:
            tensors |= cache.paged_operands(site, scalars, settings.requests)
        # Only once they are whole: the writer thread may be reading them for an earlier hit.
        site.scalars, site.value_names = scalars, tuple(settings.values)
        site.probe(tensors, values=tuple(settings.values.values()))

    observe(layer.impl, "forward", after=probe)


def check_output(plan: Plan, site: Site, output: torch.Tensor) -> None:
    """List the output as unwatched if it is packed FP4, as when a quantiser is fused in."""
    if output.dtype not in FLOATS and site.scans_output:
        site.scans_output = False
        plan.skip("the output of attention", "it is packed FP4, which cannot hold a NaN")


def _unmodelled(config: VllmConfig, layer: Attention) -> list[str]:
    """List the features that the reference lacks, or an audit would blame the kernel for them."""
    has_own_mask = (
        type(layer).__name__ not in _CAUSAL_LAYERS or getattr(layer.impl, "chunk_lookback", -1) >= 0
    )
    found = {
        "this layer's own mask": has_own_mask,
        "a square root in ALiBi": getattr(layer.impl, "use_alibi_sqrt", False),
        "a scale for each head": any(getattr(layer, f"_{x}_scale").numel() > 1 for x in "qkv"),
        "context parallelism": config.parallel_config.decode_context_parallel_size > 1,
        "this backend's order within a page": layer.attn_backend.get_name() in _OWN_PAGE_ORDER,
    }
    return [name for name, is_present in found.items() if is_present]


def _scalars_by_step(
    config: VllmConfig, layer: Attention
) -> Callable[[StepBatch], dict[str, Any]] | None:
    """Give the scalars that vary by step. An image's mask applies only in a step with one."""
    if not layer.use_mm_prefix:
        return None
    scalars = {"unmodelled": [*_unmodelled(config, layer), "the mask of an image's tokens"]}
    return lambda batch: scalars if batch.has_two_way_spans else {}


def _weights(impl: Any) -> dict[str, Tensor]:
    found = {name: getattr(impl, name, None) for name in ("sinks", "alibi_slopes")}
    return {name: tensor for name, tensor in found.items() if isinstance(tensor, Tensor)}
