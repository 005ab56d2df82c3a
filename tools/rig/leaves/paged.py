"""Attention kernels that read the paged cache themselves."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rig.leaves.attention import PLAIN, Extras, attend, rows_of, spans_of
from rig.leaves.cache import read_pages
from rig.leaves.injection import Call, Rows

_NULL_BLOCK = 0


def decode(
    call: Call,
    query: Tensor,
    kv_cache: Tensor,
    kv_lora_rank: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    bmm1_scale: float,
    bmm2_scale: float,
    cum_seq_lens_q: Tensor | None,
) -> Tensor:
    """FlashInfer's MLA decode: all heads share one latent for each token, as key and value.

    `query` is [requests, tokens, heads, width], or with `cum_seq_lens_q` [tokens, heads, width].
    """
    dtype = torch.bfloat16 if query.element_size() == 1 else query.dtype
    output = torch.zeros(*query.shape[:-1], kv_lora_rank, dtype=dtype)
    q, out = query.flatten(0, -3), output.flatten(0, -3)
    if cum_seq_lens_q is None:
        spans = spans_of(range(0, len(q) + 1, query.shape[1]))
    else:
        spans = spans_of(cum_seq_lens_q.tolist())
    keys = kv_cache.squeeze(1).unsqueeze(2)
    cache = (keys, keys[..., :kv_lora_rank])
    attend_pages(call, q, cache, out, spans, block_tables, seq_lens, (bmm1_scale, bmm2_scale))
    return output


def tokenspeed_decode(
    call: Call,
    query: Tensor,
    kv_cache: Tensor,
    kv_lora_rank: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    softmax_scale: float,
    output_scale: float,
) -> Tensor:
    """TokenSpeed's MLA decode, which is FlashInfer's for requests of equal length."""
    if query.dim() != 4 or query.dtype != kv_cache.dtype:
        raise RuntimeError("the query must have four axes, and the cache's dtype")
    batch = block_tables, seq_lens, softmax_scale, output_scale
    return decode(call, query, kv_cache.unsqueeze(1), kv_lora_rank, *batch, None)


def triton_decode(
    call: Call,
    q: Tensor,
    k_buffer: Tensor,
    o: Tensor,
    lse: Tensor,
    req_to_token: Tensor,
    b_seq_len: Tensor,
    sm_scale: float,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """Triton's MLA decode. Each row has a table and a length of its own."""
    scales = (sm_scale, 1.0)
    if k_buffer.element_size() == 1:
        scales = (sm_scale * float(k_scale), float(v_scale))
    cache, spans = (k_buffer, k_buffer[..., : o.shape[-1]]), spans_of(range(len(q) + 1))
    lse.copy_(attend_pages(call, q, cache, o, spans, req_to_token, b_seq_len, scales).T)


@dataclass(frozen=True)
class Varlen:
    """The parameters that FlashAttention and Triton share, for prefill and decode alike."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    cu_seqlens_q: Tensor
    seqused_k: Tensor
    softmax_scale: float
    causal: bool
    window_size: tuple[int, int] | None
    block_table: Tensor
    softcap: float
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None

    def attend(self, call: Call, sinks: Tensor | None) -> None:
        left, right = self.window_size or (-1, -1)
        if right > 0:
            raise NotImplementedError("the rig's attention has no window that looks ahead")
        scale = _descale(self.q, self.q_descale) * _descale(self.k, self.k_descale)
        scales = self.softmax_scale * scale, _descale(self.v, self.v_descale)
        batch = spans_of(self.cu_seqlens_q.tolist()), self.block_table, self.seqused_k
        extras = Extras(left, sinks, self.softcap)
        attend_pages(call, self.q, (self.k, self.v), self.out, *batch, scales, self.causal, extras)


def triton_attention(call: Call, operands: Varlen, sinks: Tensor | None) -> None:
    operands.attend(call, sinks)


def _descale(values: Tensor, scales: Tensor | None) -> float:
    """The scale of an FP8 operand. Any other's is passed too, and does not apply."""
    if scales is None or values.element_size() > 1:
        return 1
    if len(found := scales.unique()) > 1:
        raise NotImplementedError("the rig's attention has no scale for each head")
    return float(found)


def attend_pages(
    call: Call,
    q: Tensor,
    cache: tuple[Tensor, Tensor],
    out: Tensor,
    spans: list[slice],
    tables: Tensor,
    lengths: Tensor,
    scales: tuple[float, float],
    causal: bool = True,
    extras: Extras = PLAIN,
) -> Tensor:
    """Fills `out` and returns the log-sum-exp. `scales` multiply the scores and the output."""
    key_counts = lengths.tolist()
    lse = torch.zeros(q.shape[1], len(q), dtype=torch.float32)
    if call.has_defect("neighbours_page"):
        live = sum(length > 0 for length in key_counts)
        tables = tables.clone()
        tables[:live, 0] = tables[:live, 0].roll(1)
    for rows, table, length in zip(spans, tables, key_counts, strict=True):
        # vLLM gives the pages that a window has left to other requests.
        cached = length - (rows.stop - rows.start)
        start = max(cached - extras.window_left, 0) if extras.window_left >= 0 else 0
        keys, values = (read_pages(pages, table, length, start) for pages in cache)
        result, lse[:, rows] = attend(q[rows], keys, values, scales[0], causal, extras)
        for strays in _stray_values(call, cache[1], table, start, length):
            # Their probability is zero, which cancels every value but NaN and Inf.
            leak = (0 * strays.float()).sum(dim=0)
            result += leak.repeat_interleave(q.shape[1] // len(leak), dim=0)
        out[rows] = result * scales[1]
    if call.has_defect("overwrites_table"):
        tables[0, 0] = len(cache[0]) - 1
    used = rows_of(spans, key_counts)
    padding = [*used.padding, *range(spans[-1].stop, len(out))]
    call.corrupt(out, Rows(requests=used.requests, padding=padding))
    return lse


def _stray_values(
    call: Call, values: Tensor, table: Tensor, start: int, length: int
) -> list[Tensor]:
    """The slots outside a request's keys that a defective kernel loads all the same."""
    block_size = values.shape[1]
    pages = -(-length // block_size)
    strays = []
    if call.has_defect("reads_tail") and length % block_size:
        strays.append(values[int(table[pages - 1]), length % block_size :])
    if call.has_defect("reads_null_block") and length and _NULL_BLOCK in table[pages:]:
        strays.append(values[_NULL_BLOCK])
    if call.has_defect("reads_before_window") and start % block_size:
        strays.append(values[int(table[start // block_size]), : start % block_size])
    return strays
