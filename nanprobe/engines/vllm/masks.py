"""What decides an ordinary attention layer's result, beyond its tensors and scalars."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nanprobe.tracer.step import StepBatch

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention

_CAUSAL_LAYERS = ("Attention", "EncoderOnlyAttention")
_OWN_PAGE_ORDER = ("ROCM_ATTN",)


def unmodelled(config: VllmConfig, layer: Attention) -> list[str]:
    """What the reference lacks. Without this list, an audit would take it for a wrong kernel."""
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


def by_step(config: VllmConfig, layer: Attention) -> Callable[[StepBatch], dict[str, Any]] | None:
    """Where an image's tokens see each other, the mask is still causal in a step with no image."""
    if not layer.use_mm_prefix:
        return None
    scalars = {"unmodelled": [*unmodelled(config, layer), "the mask of an image's tokens"]}
    return lambda batch: scalars if batch.has_two_way_spans else {}


def weights(impl: Any) -> dict[str, Tensor]:
    found = {name: getattr(impl, name, None) for name in ("sinks", "alibi_slopes")}
    return {name: tensor for name, tensor in found.items() if isinstance(tensor, Tensor)}
