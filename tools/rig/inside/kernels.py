"""Every place where the rig swaps one of vLLM's or FlashInfer's kernels for a stand-in."""

from importlib import import_module
from typing import Any

import torch
from vllm.platforms import current_platform

from rig.inside.binding import Binder
from rig.inside.sites import current_site, watch_lookup
from rig.leaves import attention, cache, moe, moe_nvfp4
from rig.leaves.injection import Injector

_BACKENDS = "vllm.v1.attention.backends"
_LAYERS = "vllm.model_executor.layers"
_B200_SM_COUNT = 148


class _CudaPlatform:
    """The platform as a module must see it to follow its CUDA branch."""

    def is_cuda(self) -> bool:
        return True

    def is_cuda_alike(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(current_platform, name)


def install(model_config: Any, injector: Injector) -> Binder:
    """The operators keep their CPU kernels for as long as the result is alive."""
    current_platform.import_kernels()
    binder = Binder(injector, current_site)
    if model_config.use_mla:
        _mla_prefill(binder)
        _mla_decode(binder)
    else:
        _ordinary_attention(binder)
    if model_config.is_moe:
        watch_lookup(_module(f"{_LAYERS}.fused_moe.runner.moe_runner"), "get_layer_from_name", True)
        (_nvfp4_experts if model_config.quantization else _triton_experts)(binder)
    return binder


def _module(name: str, as_cuda: bool = False) -> Any:
    module: Any = import_module(name)
    if as_cuda:
        module.current_platform = _CudaPlatform()
    return module


def _mla_prefill(binder: Binder) -> None:
    # The backend imports this name, which vLLM defines on GPU platforms only.
    _module(f"{_BACKENDS}.fa_utils").compile_flash_attn_varlen_func_from_specs = None
    backend = _module(f"{_BACKENDS}.mla.prefill.flash_attn", as_cuda=True)
    backend.flash_attn_varlen_func = binder.function(
        _module("vllm.vllm_flash_attn").flash_attn_varlen_func,
        "prefill",
        attention.prefill,
        ignore=["max_seqlen_q", "max_seqlen_k", "fa_version", "num_splits"],
    )
    _module("vllm.v1.attention.ops.merge_attn_states", as_cuda=True)
    binder.operator(torch.ops._C.merge_attn_states.default, "merge", attention.merge)
    cache_ops = torch.ops._C_cache_ops
    binder.operator(cache_ops.concat_and_cache_mla.default, "cache_write", cache.write_latents)
    binder.operator(
        cache_ops.gather_and_maybe_dequant_cache.default, "cache_gather", cache.gather_latents
    )
    watch_lookup(_module(f"{_LAYERS}.attention.mla_attention"), "get_attention_context")


def _mla_decode(binder: Binder) -> None:
    backend = _module(f"{_BACKENDS}.mla.flashinfer_mla")
    shape_hints = ["qk_nope_head_dim", "qk_rope_head_dim", "max_seq_len"]
    backend.trtllm_batch_decode_with_kv_cache_mla = binder.function(
        backend.trtllm_batch_decode_with_kv_cache_mla,
        "decode",
        attention.decode,
        ignore=[*shape_hints, "backend", "workspace_buffer", "multi_ctas_kv_counter_buffer"],
    )
    backend.get_device_sm_count = lambda device: _B200_SM_COUNT
    # Left to itself, the backend allocates this on "cuda". Its pages are never touched.
    size = backend.FLASHINFER_MLA_LSE_WORKSPACE_BUFFER_SIZE
    backend._fi_workspace = torch.empty(size, dtype=torch.int8)


def _ordinary_attention(binder: Binder) -> None:
    backend = _module(f"{_BACKENDS}.triton_attn")
    tuning = ["max_seqlen_q", "max_seqlen_k", "seq_threshold_3D", "num_par_softmax_segments"]
    scratch = ["softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"]
    backend.unified_attention = binder.function(
        backend.unified_attention,
        "attention",
        attention.paged_attention,
        ignore=[*tuning, *scratch, "q_descale", "k_descale", "v_descale"],
    )
    backend.triton_reshape_and_cache_flash = binder.function(
        backend.triton_reshape_and_cache_flash,
        "cache_write",
        cache.write_keys_and_values,
        ignore=["k_scale", "v_scale"],
    )
    watch_lookup(_module(f"{_LAYERS}.attention.attention"), "get_attention_context")


def _triton_experts(binder: Binder) -> None:
    # The oracle has no list of backends for a platform that it does not know.
    oracle = _module(f"{_LAYERS}.fused_moe.oracle.unquantized")
    oracle._get_priority_backends = lambda config: [oracle.UnquantizedMoeBackend.TRITON]
    experts = _module(f"{_LAYERS}.fused_moe.experts.triton_moe")
    experts.TritonExperts._supports_current_device = staticmethod(lambda: True)
    experts.invoke_fused_moe_triton_kernel = binder.function(
        experts.invoke_fused_moe_triton_kernel, "moe_gemm", moe.grouped_gemm, ["compute_type"]
    )
    binder.operator(torch.ops._moe_C.moe_align_block_size.default, "moe_sort", moe.sort_by_expert)
    binder.operator(torch.ops._C.silu_and_mul.default, "moe_activation", moe.silu_and_mul)
    binder.operator(torch.ops._moe_C.moe_sum.default, "moe", moe.sum_choices)


def _nvfp4_experts(binder: Binder) -> None:
    experts = _module(f"{_LAYERS}.fused_moe.experts.trtllm_nvfp4_moe", as_cuda=True)
    experts.has_flashinfer_trtllm_fused_moe = lambda: True
    # The experts class passes this as a `device=`, where an integer would mean a GPU.
    _module("torch.accelerator").current_device_index = lambda: "cpu"
    binder.operator(torch.ops._C.scaled_fp4_quant.out, "fp4_quantize", moe_nvfp4.quantize_input)

    flashinfer, fused = _module("flashinfer"), _module("flashinfer.fused_moe")
    flashinfer.nvfp4_block_scale_interleave = binder.function(
        flashinfer.nvfp4_block_scale_interleave, "fp4_swizzle", moe_nvfp4.interleave_scales
    )
    hints = ["num_experts", "local_num_experts", "intermediate_size", "tune_max_num_tokens"]
    fused.trtllm_fp4_block_scale_moe = binder.function(
        fused.trtllm_fp4_block_scale_moe, "moe", moe_nvfp4.route_and_run, [*hints, "topk_group"]
    )
    fused.trtllm_fp4_block_scale_routed_moe = binder.function(
        fused.trtllm_fp4_block_scale_routed_moe,
        "moe",
        moe_nvfp4.run_routed,
        [*hints, "top_k", "n_group", "topk_group", "routing_method_type"],
    )
