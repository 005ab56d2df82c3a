"""Swaps vLLM's and FlashInfer's attention kernels for stand-ins."""

from typing import Any

import torch
from vllm.platforms import current_platform

from rig import environment
from rig.inside import (
    dense_kernels,
    expert_kernels,
    hopper_kernels,
    lora_kernels,
    recurrent_kernels,
    sampler_kernels,
    sparse_kernels,
    tokenspeed_kernels,
    tuner,
)
from rig.inside.binding import Binder, StandIn
from rig.inside.modules import patchable
from rig.inside.older import mla as older_mla
from rig.inside.sites import current_site, watch_lookup
from rig.leaves import attention, cache, embedding, paged
from rig.leaves.injection import Injector

_BACKENDS = "vllm.v1.attention.backends"
_LAYERS = "vllm.model_executor.layers"


def install(config: Any, injector: Injector) -> Binder:
    """The operators keep their CPU kernels for as long as the result is alive."""
    current_platform.import_kernels()
    binder, model_config = Binder(injector, current_site), config.model_config
    if model_config.use_mla:
        if is_older := older_mla.is_present():
            older_mla.prepare()
        _mla_prefill(binder, older_mla.merge_stand_in() if is_older else attention.merge)
        _trtllm_ragged_prefill(binder)
        _mla_decode(binder, older_mla.decode if is_older else paged.decode)
        _triton_mla_decode(binder)
    else:
        dense_kernels.install(binder)
    expert_kernels.install(model_config, binder)
    sampler_kernels.install(binder)
    if current_platform.is_cuda():
        look_up = torch.ops._C.vocab_parallel_embedding.default
        binder.operator(look_up, "embedding", embedding.own_rows)
        if model_config.use_mla:
            hopper_kernels.install(binder)
            tokenspeed_kernels.install(binder)
            sparse_kernels.install(binder)
        if model_config.is_hybrid or model_config.is_attention_free:
            recurrent_kernels.install(binder)
        if config.lora_config:
            lora_kernels.install(binder)
    return binder


def _mla_prefill(binder: Binder, merge: StandIn) -> None:
    # The backend imports this name, which vLLM defines only on the platforms that it knows.
    patchable(f"{_BACKENDS}.fa_utils").compile_flash_attn_varlen_func_from_specs = None
    backend = older_mla.bound_prefill_module() or patchable(
        f"{_BACKENDS}.mla.prefill.flash_attn", as_cuda=True
    )
    backend.is_flash_attn_varlen_func_available = lambda: True
    backend.flash_attn_varlen_func = binder.function(
        patchable("vllm.vllm_flash_attn").flash_attn_varlen_func,
        "prefill",
        attention.prefill,
        ignore=["max_seqlen_q", "max_seqlen_k", "fa_version", "num_splits"],
    )
    patchable("vllm.v1.attention.ops.merge_attn_states", as_cuda=True)
    binder.operator(torch.ops._C.merge_attn_states.default, "merge", merge)
    cache_ops = torch.ops._C_cache_ops
    binder.operator(cache_ops.concat_and_cache_mla.default, "cache_write", cache.write_latents)
    binder.operator(
        cache_ops.gather_and_maybe_dequant_cache.default, "cache_gather", cache.gather_latents
    )
    watch_lookup(patchable(f"{_LAYERS}.attention.mla_attention"), "get_attention_context")


def _trtllm_ragged_prefill(binder: Binder) -> None:
    # The backend imports the kernel afresh in each call.
    flashinfer = patchable("flashinfer.prefill")
    shape_hints = ["seq_lens", "max_q_len", "max_kv_len", "batch_size"]
    flashinfer.trtllm_ragged_attention_deepseek = binder.function(
        flashinfer.trtllm_ragged_attention_deepseek,
        "prefill",
        attention.ragged_prefill,
        ignore=[*shape_hints, "workspace_buffer", "o_sf_scale", "backend"],
    )


def _mla_decode(binder: Binder, stand_in: StandIn) -> None:
    backend = patchable(f"{_BACKENDS}.mla.flashinfer_mla")
    shape_hints = ["qk_nope_head_dim", "qk_rope_head_dim", "max_seq_len", "max_q_len"]
    buffers = ["workspace_buffer", "multi_ctas_kv_counter_buffer", "out"]  # it returns its own
    kernel = binder.function(
        backend.trtllm_batch_decode_with_kv_cache_mla,
        "decode",
        stand_in,
        ignore=[*shape_hints, *buffers, "backend"],
    )
    is_tuned = current_platform.is_cuda()  # earlier releases run on a platform of the rig's own
    backend.trtllm_batch_decode_with_kv_cache_mla = tuner.mla_decode(kernel) if is_tuned else kernel
    backend.get_device_sm_count = lambda device: environment.gpu().multiprocessors
    # Left to itself, the backend allocates this on "cuda". Its pages are never touched.
    size = getattr(backend, "FLASHINFER_MLA_LSE_WORKSPACE_BUFFER_SIZE", 0)
    backend._fi_workspace = torch.empty(size, dtype=torch.int8)


def _triton_mla_decode(binder: Binder) -> None:
    backend = patchable(f"{_BACKENDS}.mla.triton_mla")
    backend.decode_attention_fwd = binder.function(
        backend.decode_attention_fwd,
        "decode",
        paged.triton_decode,
        ignore=["v_buffer", "attn_logits", "num_kv_splits", "page_size", "is_mla"],
    )
