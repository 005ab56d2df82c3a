"""Swaps the kernels of ordinary attention for stand-ins."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.platforms import current_platform

from rig import environment
from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.inside.sites import watch_lookup
from rig.leaves import cache, flash, paged, trtllm

_BACKENDS = "vllm.v1.attention.backends"
_LENGTH_HINTS = ["max_seqlen_q", "max_seqlen_k"]
_TRTLLM_BUFFERS = ["workspace_buffer", "multi_ctas_kv_counter_buffer"]
FLASH_HINTS = [*_LENGTH_HINTS, "num_splits", "scheduler_metadata"]


def install(binder: Binder) -> None:
    watch_lookup(
        patchable("vllm.model_executor.layers.attention.attention"), "get_attention_context"
    )
    backend = patchable(f"{_BACKENDS}.triton_attn")
    triton(binder, backend)
    backend.triton_reshape_and_cache_flash = binder.function(
        backend.triton_reshape_and_cache_flash, "cache_write", cache.write_keys_and_values
    )
    if current_platform.is_cuda():
        _flashinfer(binder)
        backend = patchable(f"{_BACKENDS}.flash_attn")
        real = backend.flash_attn_varlen_func
        backend.flash_attn_varlen_func = paged_flash_attention(binder, real)
        scheduler(binder, backend)
        write = torch.ops._C_cache_ops.reshape_and_cache_flash.default
        binder.operator(write, "cache_write", cache.write_keys_and_values)


def triton(binder: Binder, module: Any) -> None:
    tuning = [*_LENGTH_HINTS, "seq_threshold_3D", "num_par_softmax_segments"]
    scratch = ["softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"]
    module.unified_attention = binder.function(
        module.unified_attention,
        "attention",
        paged.triton_attention,
        ignore=[*tuning, *scratch, "kv_quant_mode"],  # the cache's dtype tells the mode
    )


def _flashinfer(binder: Binder) -> None:
    backend = patchable(f"{_BACKENDS}.flashinfer")
    trtllm_context(binder, backend)
    trtllm_decode(binder, backend)
    backend.get_device_sm_count = lambda device: environment.gpu().multiprocessors
    # Left to itself, the backend allocates these on "cuda". The stand-ins read neither.
    unused = torch.empty(0, dtype=torch.uint8)
    backend.trtllm_workspace_buffer = unused
    backend._get_multi_ctas_kv_counter_buffer = lambda *_: unused


def trtllm_context(binder: Binder, module: Any) -> None:
    module.trtllm_batch_context_with_kv_cache = binder.function(
        module.trtllm_batch_context_with_kv_cache,
        "attention",
        trtllm.context,
        ignore=[*_TRTLLM_BUFFERS, "max_q_len", "max_kv_len", "batch_size", "cum_seq_lens_kv"],
    )


def trtllm_decode(binder: Binder, module: Any) -> None:
    module.trtllm_batch_decode_with_kv_cache = binder.function(
        module.trtllm_batch_decode_with_kv_cache,
        "attention",
        trtllm.decode,
        ignore=[*_TRTLLM_BUFFERS, "max_seq_len", "max_q_len", "backend"],
    )


def paged_flash_attention(binder: Binder, real: Callable[..., Any]) -> Callable[..., Any]:
    return binder.function(real, "attention", flash.attention, FLASH_HINTS)


def scheduler(binder: Binder, module: Any) -> None:
    """Swaps the function by which FA3 plans ahead how to share the work among multiprocessors."""
    lengths = ["max_seqlen_k", "cache_seqlens", "cu_seqlens_q"]
    module.get_scheduler_metadata = binder.function(
        module.get_scheduler_metadata, "schedule", flash.schedule, lengths
    )
