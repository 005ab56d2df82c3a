"""The kernels before sparse attention: two that norm, rotate and store, and the indexer's own.

The first two are Triton's in vLLM. The interpreter would run a program for each token and head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rig import environment
from rig.leaves import cache
from rig.leaves.injection import Call
from rig.nvfp4 import FP8, FP8_MAX


@dataclass(frozen=True)
class Latents:
    kv_c: Tensor
    kv_rms_norm_w: Tensor
    kv_rms_eps: float
    k_pe: Tensor
    k_rope_cos_sin_cache: Tensor
    kv_c_out: Tensor
    k_pe_out: Tensor
    slot_mapping: Tensor
    mla_kv_cache: Tensor | None
    mla_kv_cache_dtype: str
    mla_k_scale: Tensor
    skip_scale: bool


@dataclass(frozen=True)
class IndexKey:
    index_k: Tensor | None
    index_k_layer_norm_w: Tensor
    index_k_layer_norm_bias: Tensor
    index_k_layer_norm_eps: float
    index_k_rope_cos_sin_cache: Tensor
    index_rope_interleave: bool
    indexer_slot_mapping: Tensor
    indexer_k_cache: Tensor | None
    topk_indices_buffer: Tensor


@dataclass(frozen=True)
class IndexQuery:
    index_q: Tensor | None
    index_q_cos_sin_cache: Tensor
    index_rope_interleave: bool
    index_weights: Tensor
    index_weights_softmax_scale: float
    index_weights_head_scale: float


def norm_and_store(
    call: Call,
    positions: Tensor,
    q_c: Tensor,
    q_rms_norm_w: Tensor,
    q_rms_eps: float,
    latents: Latents,
    key: IndexKey,
) -> Tensor:
    latents.kv_c_out.copy_(_normed(latents.kv_c, latents.kv_rms_norm_w, latents.kv_rms_eps))
    latents.k_pe_out.copy_(_rotated(latents.k_pe, latents.k_rope_cos_sin_cache[positions]))
    if latents.mla_kv_cache is not None:
        _store_latents(call, latents, latents.mla_kv_cache)
    if key.index_k is not None:
        key.topk_indices_buffer[: len(positions)] = -1
        norm = key.index_k_layer_norm_w, key.index_k_layer_norm_bias, key.index_k_layer_norm_eps
        keys = functional.layer_norm(key.index_k.float(), key.index_k.shape[1:], *norm)
        keys = _rotated(keys, key.index_k_rope_cos_sin_cache[positions], key.index_rope_interleave)
        if key.indexer_k_cache is not None:
            _store_keys(keys, key.indexer_k_cache, key.indexer_slot_mapping)
    return _normed(q_c, q_rms_norm_w, q_rms_eps).to(q_c.dtype)


def prepare_queries(
    call: Call,
    positions: Tensor,
    q_pe: Tensor,
    q_pe_cos_sin_cache: Tensor,
    ql_nope: Tensor,
    q_scale: Tensor,
    quantize_mqa: bool,
    index: IndexQuery,
) -> tuple[Tensor, Tensor, Tensor]:
    query = _rotated(q_pe, q_pe_cos_sin_cache[positions, None])
    if quantize_mqa:
        query = (torch.cat([ql_nope.float(), query], -1) / q_scale).clamp(-FP8_MAX, FP8_MAX)
    query = query.to(FP8 if quantize_mqa else q_pe.dtype)
    if index.index_q is None:
        return torch.zeros(1, 1, 1, dtype=FP8), torch.zeros(1, 1), query
    given = index.index_q, index.index_q_cos_sin_cache, index.index_weights
    scales = index.index_weights_softmax_scale, index.index_weights_head_scale
    return *prepare_index_query(
        call, positions, *given, *scales, not index.index_rope_interleave
    ), query


def prepare_index_query(
    call: Call,
    positions: Tensor,
    q: Tensor,
    cos_sin_cache: Tensor,
    weights: Tensor,
    softmax_scale: float,
    head_scale: float,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    """A fault lands in the query, before that is quantised. Its scales go into the weights."""
    rotated = _rotated(q, cos_sin_cache[positions, None], not is_neox)
    call.corrupt(rotated, call.token_rows(len(rotated)))
    values, scales = _quantized(rotated)
    return values, weights.float() * scales * softmax_scale * head_scale


def store_keys(call: Call, k: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    _store_keys(k[: len(slot_mapping)].float(), kv_cache, slot_mapping)


def gather_keys(
    call: Call,
    kv_cache: Tensor,
    dst_k: Tensor,
    dst_scale: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
) -> None:
    starts, (values, scales) = cu_seq_lens.tolist(), _halves(kv_cache)
    for table, start, stop in zip(block_table, starts, starts[1:], strict=False):
        dst_k.view(torch.uint8)[start:stop] = cache.read_pages(values, table, stop - start)
        dst_scale[start:stop] = cache.read_pages(scales, table, stop - start)


def score_prefill(
    call: Call,
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    max_seqlen_k: int,
) -> Tensor:
    """Each row's scores start at column 0. Past its last key they are NaN, as stale ones may be."""
    scores = _scores(q[0], weights, kv[0], kv[1].contiguous().view(torch.uint8))
    columns = cu_seqlen_ks[:, None].long() + torch.arange(max_seqlen_k)
    own = scores.gather(1, columns.clamp(max=scores.shape[1] - 1))
    return own.where(columns < cu_seqlen_ke[:, None], torch.nan)


def score_decode(
    call: Call,
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    max_model_len: int,
) -> Tensor:
    queries, halves = q[0].flatten(0, 1), _halves(kv_cache.squeeze(2))
    logits = torch.full((len(queries), max_model_len), torch.nan)
    for row, length in enumerate(context_lens.flatten().tolist()):
        table, own = block_tables[row // q[0].shape[1]], slice(row, row + 1)
        if length > 0:
            values, scales = (cache.read_pages(half, table, length) for half in halves)
            logits[own, :length] = _scores(queries[own], weights[own], values.view(FP8), scales)
    return logits


def choose_for_prefill(
    call: Call,
    logits: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    raw_topk_indices: Tensor,
) -> None:
    if cu_seqlen_ks.any():
        raise NotImplementedError("on the rig each row's scores start at column 0")
    choose_for_decode(call, logits, cu_seqlen_ke, raw_topk_indices)


def choose_for_decode(
    call: Call, logits: Tensor, seq_lens: Tensor, raw_topk_indices: Tensor
) -> None:
    raw_topk_indices.fill_(-1)
    for row, length in enumerate(seq_lens.flatten().tolist()):
        count = min(max(length, 0), raw_topk_indices.shape[1])
        raw_topk_indices[row, :count] = logits[row, :length].topk(count).indices


def _scores(queries: Tensor, weights: Tensor, keys: Tensor, scale_bytes: Tensor) -> Tensor:
    scales = scale_bytes.reshape(-1, 4)
    scales = 2.0 ** (scales[:, 0] - 127.0) if _has_mx_scales() else scales.view(torch.float32)[:, 0]
    by_head = (queries.float() @ keys.float().T).relu()
    return (by_head * weights.float()[..., None]).sum(1) * scales


def _store_latents(call: Call, latents: Latents, pages: Tensor) -> None:
    form, slots = latents.mla_kv_cache_dtype, latents.slot_mapping
    if form != "fp8_ds_mla":
        scale = latents.mla_k_scale, latents.skip_scale
        cache.write_latents(call, latents.kv_c_out, latents.k_pe_out, pages, slots, form, *scale)
        return
    latent = latents.kv_c_out.clone()
    call.corrupt(latent, call.token_rows(len(latent)))
    values, scales = _quantized(latent.float().unflatten(1, (4, -1)))
    parts = values.flatten(1), scales, latents.k_pe_out
    _store(pages.view(torch.uint8), slots, torch.cat([each.view(torch.uint8) for each in parts], 1))


def _store_keys(keys: Tensor, pages: Tensor, slots: Tensor) -> None:
    values, scales = _quantized(keys)
    scale_bytes = scales[:, None].view(torch.uint8)
    if _has_mx_scales():
        scale_bytes = (scales.view(torch.int32) >> 23).to(torch.uint8)[:, None].expand(-1, 4)
    for half, entries in zip(_halves(pages), (values.view(torch.uint8), scale_bytes), strict=True):
        _store(half, slots, entries)


def _store(pages: Tensor, slots: Tensor, entries: Tensor) -> None:
    live = (slots[: len(entries)] >= 0).nonzero()[:, 0]
    pages[slots[live] // pages.shape[1], slots[live] % pages.shape[1]] = entries[live]


def _halves(pages: Tensor) -> list[Tensor]:
    """Views the indexer's pages as their keys, and the four bytes of each key's scale."""
    _, size, width = pages.shape
    halves = pages.flatten(1).split([size * (width - 4), size * 4], 1)
    return [half.view(len(pages), size, -1) for half in halves]


def _has_mx_scales() -> bool:
    """On Blackwell a scale is its exponent, four times over. Elsewhere it is a float32."""
    return environment.gpu().capability[0] == 10


def _quantized(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = (values.abs().amax(-1).clamp(min=1e-4) / FP8_MAX).log2().ceil().exp2()
    return (values / scales[..., None]).to(FP8), scales


def _normed(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(values.float(), values.shape[1:], weight.float(), epsilon)


def _rotated(values: Tensor, angles: Tensor, is_interleaved: bool = True) -> Tensor:
    """Rotates the first columns of `values`. `angles` holds the cosines and then the sines."""
    result, (cos, sin) = values.float().clone(), angles.float().chunk(2, -1)
    turned = result[..., : angles.shape[-1]]
    first, second = (turned[..., ::2], turned[..., 1::2]) if is_interleaved else turned.chunk(2, -1)
    first[...], second[...] = first * cos - second * sin, second * cos + first * sin
    return result
