"""Swaps the kernels of ordinary attention for stand-ins."""

from typing import Any

import torch
from vllm.platforms import current_platform

from rig import environment
from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.inside.sites import watch_lookup
from rig.leaves import cache, paged, trtllm

_BACKENDS = "vllm.v1.attention.backends"
_LENGTH_HINTS = ["max_seqlen_q", "max_seqlen_k"]
# These apply to an FP8 cache only, which the stand-in refuses.
_DESCALES = ["q_descale", "k_descale", "v_descale"]


def install(binder: Binder) -> None:
    watch_lookup(
        patchable("vllm.model_executor.layers.attention.attention"), "get_attention_context"
    )
    _triton(binder)
    if current_platform.is_cuda():
        _flashinfer(binder)
        _flash_attention(binder)
        write = torch.ops._C_cache_ops.reshape_and_cache_flash.default
        binder.operator(write, "cache_write", cache.write_keys_and_values, ["k_scale", "v_scale"])


def _triton(binder: Binder) -> None:
    backend = patchable(f"{_BACKENDS}.triton_attn")
    tuning = [*_LENGTH_HINTS, "seq_threshold_3D", "num_par_softmax_segments"]
    scratch = ["softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"]
    backend.unified_attention = binder.function(
        backend.unified_attention,
        "attention",
        paged.paged_attention,
        ignore=[*tuning, *scratch, *_DESCALES],
    )
    backend.triton_reshape_and_cache_flash = binder.function(
        backend.triton_reshape_and_cache_flash,
        "cache_write",
        cache.write_keys_and_values,
        ignore=["k_scale", "v_scale"],
    )


def _flashinfer(binder: Binder) -> None:
    backend = patchable(f"{_BACKENDS}.flashinfer")
    buffers = ["workspace_buffer", "multi_ctas_kv_counter_buffer"]
    backend.trtllm_batch_context_with_kv_cache = binder.function(
        backend.trtllm_batch_context_with_kv_cache,
        "attention",
        trtllm.context,
        ignore=[*buffers, "max_q_len", "max_kv_len", "batch_size", "cum_seq_lens_kv"],
    )
    backend.trtllm_batch_decode_with_kv_cache = binder.function(
        backend.trtllm_batch_decode_with_kv_cache,
        "attention",
        trtllm.decode,
        ignore=[*buffers, "max_seq_len", "max_q_len", "backend"],
    )
    backend.get_device_sm_count = lambda device: environment.gpu().multiprocessors
    # Left to itself, the backend allocates these on "cuda". The stand-ins read neither.
    unused = torch.empty(0, dtype=torch.uint8)
    backend.trtllm_workspace_buffer = unused
    backend._get_multi_ctas_kv_counter_buffer = lambda *_: unused


def _flash_attention(binder: Binder) -> None:
    backend = patchable(f"{_BACKENDS}.flash_attn")
    backend.flash_attn_varlen_func = binder.function(
        backend.flash_attn_varlen_func,
        "attention",
        paged.paged_attention,
        ignore=[*_LENGTH_HINTS, *_DESCALES, "fa_version", "num_splits", "scheduler_metadata"],
    )
    backend.get_scheduler_metadata = no_schedule


def no_schedule(*_: Any, **__: Any) -> torch.Tensor:
    """FA3 plans ahead how to share the work among multiprocessors. A stand-in needs no plan."""
    return torch.zeros(1, dtype=torch.int32)
