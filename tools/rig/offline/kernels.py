"""Puts the stand-ins where the kernels are defined, since no backend imports them here."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from vllm.platforms import current_platform

from rig.inside import sampler_kernels
from rig.inside.binding import Binder, StandIn
from rig.inside.modules import patchable
from rig.leaves import attention, moe_nvfp4, paged
from rig.leaves.injection import Injector, Site

_OPS = "vllm.v1.attention.ops"
# Parameters that only size scratch memory or pick among equivalent kernels.
_HINTS = {
    *("max_seqlen_q", "max_seqlen_k", "max_q_len", "max_kv_len", "max_seq_len", "batch_size"),
    *("workspace_buffer", "attn_logits", "num_kv_splits", "fa_version", "backend", "o_sf_scale"),
    *("qk_nope_head_dim", "qk_rope_head_dim", "v_buffer", "page_size", "is_mla"),
    *("seq_threshold_3D", "num_par_softmax_segments", "k_descale", "v_descale"),
    *("softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"),
    *("num_experts", "local_num_experts", "intermediate_size", "topk_group"),
}


def install(injector: Injector) -> Binder:
    """The operators keep their CPU kernels for as long as the result is alive."""
    current_platform.import_kernels()
    binder = Binder(injector, Site)

    def bound(real: Any, leaf: str, stand_in: StandIn, ignore: Collection[str] = ()) -> Any:
        hints = _HINTS & inspect.signature(real).parameters.keys()
        return binder.function(real, leaf, stand_in, [*hints, *ignore])

    def swap(module: str, name: str, *binding: Any) -> None:
        setattr(patchable(module), name, bound(getattr(patchable(module), name), *binding))

    flash = patchable("vllm.vllm_flash_attn")
    ragged = bound(flash.flash_attn_varlen_func, "prefill", attention.prefill)
    by_page = bound(flash.flash_attn_varlen_func, "attention", paged.paged_attention)
    flash.flash_attn_varlen_func = lambda **given: (by_page if "block_table" in given else ragged)(
        **given
    )
    patchable("vllm.v1.attention.backends.fa_utils")  # spares each command its import
    prefill = ("prefill", attention.ragged_prefill, ["seq_lens"])
    swap("flashinfer.prefill", "trtllm_ragged_attention_deepseek", *prefill)
    decode = ("decode", paged.decode, ["out"])  # it returns a tensor of its own
    swap("flashinfer.decode", "trtllm_batch_decode_with_kv_cache_mla", *decode)
    swap(f"{_OPS}.triton_decode_attention", "decode_attention_fwd", "decode", paged.triton_decode)
    unified = ("attention", paged.paged_attention)
    swap(f"{_OPS}.triton_unified_attention", "unified_attention", *unified)
    patchable(f"{_OPS}.merge_attn_states", as_cuda=True)
    binder.operator(torch.ops._C.merge_attn_states.default, "merge", attention.merge)

    patchable("vllm._custom_ops")
    binder.operator(torch.ops._C.scaled_fp4_quant.out, "fp4_quantize", moe_nvfp4.quantize_input)
    swap("flashinfer.fused_moe", "trtllm_fp4_block_scale_moe", "moe", moe_nvfp4.route_and_run)
    routed = ("moe", moe_nvfp4.run_routed, ["top_k", "n_group", "routing_method_type"])
    swap("flashinfer.fused_moe", "trtllm_fp4_block_scale_routed_moe", *routed)
    sampler_kernels.install(binder)
    return binder
