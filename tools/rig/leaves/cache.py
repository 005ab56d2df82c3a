"""Kernels that write and read the paged KV cache."""

import itertools

import torch
from torch import Tensor

from rig.leaves.injection import Call, Rows
from rig.nvfp4 import FP8, FP8_MAX


def read_pages(cache: Tensor, block_ids: Tensor, tokens: int, start: int = 0) -> Tensor:
    """One request's entries from `start` up to `tokens`. The rest of their pages stays out."""
    positions = torch.arange(start, tokens)
    block_size = cache.shape[1]
    return cache[block_ids[positions // block_size].long(), positions % block_size]


def write_latents(
    call: Call,
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool,
) -> None:
    # Graph padding can make the inputs longer than the slot mapping.
    entries = torch.cat([kv_c, k_pe], dim=-1)[: len(slot_mapping)]
    slots = _corrupt_entries(call, entries, slot_mapping)
    if _is_fp8(kv_cache_dtype):
        entries = _fp8_bytes(entries, 1 if skip_scale else scale)
        kv_cache = kv_cache.view(torch.uint8)
    _store(kv_cache, slots, entries)


def write_keys_and_values(
    call: Call,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    value = value[: len(slot_mapping)].clone()
    slots = _corrupt_entries(call, value, slot_mapping)
    for pages, entries, scale in ((key_cache, key, k_scale), (value_cache, value, v_scale)):
        if _is_fp8(kv_cache_dtype):
            _store(pages.view(torch.uint8), slots, _fp8_bytes(entries[: len(slots)], scale))
        else:
            _store(pages, slots, entries[: len(slots)])


def gather_latents(
    call: Call,
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    token_to_seq: Tensor,
    num_tokens: int,
    kv_cache_dtype: str,
    scale: Tensor,
    seq_starts: Tensor | None,
) -> None:
    """Copies a chunk of each request's context out of the cache, for prefill."""
    requests = token_to_seq[:num_tokens].long()
    positions = torch.arange(num_tokens) - cu_seq_lens[requests]
    if seq_starts is not None:
        positions += seq_starts[requests]
    block_size = src_cache.shape[1]
    entries = src_cache[
        block_table[requests, positions // block_size].long(), positions % block_size
    ]
    dst[:num_tokens] = entries.view(FP8).float() * scale if _is_fp8(kv_cache_dtype) else entries
    spans = itertools.pairwise(cu_seq_lens.tolist())
    last_keys = [(stop - 1, stop - start) for start, stop in spans if stop > start]
    call.corrupt(dst[:num_tokens], Rows(requests=last_keys))


def _fp8_bytes(entries: Tensor, scale: Tensor | float) -> Tensor:
    return (entries.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)


def _is_fp8(kv_cache_dtype: str) -> bool:
    if kv_cache_dtype not in ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3"):
        raise NotImplementedError(f"the rig has no {kv_cache_dtype} cache")
    return kv_cache_dtype.startswith("fp8")


def _corrupt_entries(call: Call, entries: Tensor, slot_mapping: Tensor) -> Tensor:
    """Fires faults on the entries about to be stored, and returns the slots to store them in."""
    is_live = slot_mapping >= 0
    live, padding = is_live.nonzero().flatten(), (~is_live).nonzero().flatten()
    hit = call.corrupt(entries, Rows(live=live.tolist(), padding=padding.tolist()))
    # A broken kernel stores a padding row in the null block, where a sound one skips it.
    slots = slot_mapping.clone()
    slots[hit] = slots[hit].clamp(min=0)
    return slots


def _store(cache: Tensor, slots: Tensor, entries: Tensor) -> None:
    stored = slots >= 0
    block_size = cache.shape[1]
    cache[slots[stored] // block_size, slots[stored] % block_size] = entries[stored]
