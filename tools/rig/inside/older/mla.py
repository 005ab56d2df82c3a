"""MLA's kernels up to 0.27. In 0.18 and 0.20 the layer's own module also chooses the prefill."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from rig.inside import sites
from rig.inside.modules import patchable
from rig.inside.older.host_memory import OnTheHost, on_the_host
from rig.leaves import attention, paged
from rig.leaves.injection import Call

_LAYER = "vllm.model_executor.layers.attention.mla_attention"


def is_present() -> bool:
    return not hasattr(patchable(_LAYER).MLACommonPrefillMetadata, "ContextChunk")


def prepare() -> None:
    builder = patchable(_LAYER).MLACommonMetadataBuilder
    builder.build = on_the_host(builder.build)
    with OnTheHost():
        patchable("vllm.v1.attention.backends.mla.flashinfer_mla")


def bound_prefill_module() -> Any:
    """The module that holds `flash_attn_varlen_func`, if there are no prefill backends yet."""
    layer = patchable(_LAYER)
    if not hasattr(layer, "use_trtllm_ragged_deepseek_prefill"):
        return None
    layer.has_flashinfer = lambda: True  # which otherwise looks for a CUDA compiler
    _place_cache_writes(layer.MLAAttentionImpl)
    return layer


def _place_cache_writes(impl: Any) -> None:
    """These releases' write finds its layer without the look-up that the rig watches."""
    write = impl.do_kv_cache_update

    def placed(self: Any, *args: Any) -> None:
        layers = get_forward_context().no_compile_layers
        sites.enter(next(name for name in layers if getattr(layers[name], "impl", None) is self))
        write(self, *args)

    impl.do_kv_cache_update = placed


def merge_stand_in() -> Callable[..., None]:
    names = [argument.name for argument in torch.ops._C.merge_attn_states.default._schema.arguments]
    return _merge_leading if "prefill_tokens_with_context" in names else attention.merge


def _merge_leading(
    call: Call,
    output: Tensor,
    output_lse: Tensor | None,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    prefill_tokens_with_context: int | None,
) -> None:
    """The rows after those with context take the suffix, and their prefix is never read."""
    if (stop := prefill_tokens_with_context) is not None:
        prefix_output, prefix_lse = prefix_output.clone(), prefix_lse.clone()
        prefix_output[stop:], prefix_lse[:, stop:] = 0, -torch.inf
    attention.merge(call, output, output_lse, prefix_output, prefix_lse, suffix_output, suffix_lse)


def decode(
    call: Call,
    query: Tensor,
    kv_cache: Tensor,
    kv_lora_rank: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    bmm1_scale: float,
    bmm2_scale: float,
    out: Tensor | None,
) -> Tensor:
    """0.18 passes a buffer of its own, without the axis of each request's tokens."""
    operands = query, kv_cache, kv_lora_rank, block_tables, seq_lens
    result = paged.decode(call, *operands, bmm1_scale, bmm2_scale, None)
    return result if out is None else out.copy_(result.view(out.shape))
