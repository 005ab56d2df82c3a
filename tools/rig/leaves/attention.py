"""Attention kernels: FA4 prefill, the merge of its partial results, and two paged kernels."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from rig.leaves.cache import read_pages
from rig.leaves.injection import Call, Rows

# Bounds the score matrix, which would take a gigabyte for a prompt of 8,000 tokens.
_QUERY_BLOCK = 256


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    """Attention in fp32 for one request, over [tokens, heads, width] operands.

    Returns the output and the log-sum-exp as [heads, queries]. The queries are the last tokens.
    """
    queries, heads, _ = q.shape
    keys = len(k)
    output = torch.zeros(queries, heads, v.shape[-1], dtype=torch.float32)
    lse = torch.full((heads, queries), -torch.inf, dtype=torch.float32)
    if keys == 0:
        return output, lse
    # Query heads are grouped under the key head that they share.
    q = q.float().transpose(0, 1).unflatten(0, (k.shape[1], -1)) * scale
    k = k.float().permute(1, 2, 0).unsqueeze(1)
    v = v.float().transpose(0, 1).unsqueeze(1)
    for start in range(0, queries, _QUERY_BLOCK):
        stop = min(start + _QUERY_BLOCK, queries)
        visible = keys - queries + stop if causal else keys
        scores = q[:, :, start:stop] @ k[..., :visible]
        if causal:
            future = torch.ones(stop - start, stop - start, dtype=torch.bool).triu(1)
            scores[..., start - stop :].masked_fill_(future, -torch.inf)
        peak = scores.amax(dim=-1, keepdim=True)
        total = scores.sub_(peak).exp_().sum(dim=-1, keepdim=True)
        output[start:stop] = (scores @ v[:, :, :visible] / total).flatten(0, 1).transpose(0, 1)
        lse[:, start:stop] = (peak + total.log()).flatten(0, 1).squeeze(-1)
    return output, lse


def prefill(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    softmax_scale: float,
    causal: bool,
    return_softmax_lse: bool,
    out: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    output = q.new_zeros(*q.shape[:2], v.shape[-1]) if out is None else out
    lse = torch.zeros(q.shape[1], len(q), dtype=torch.float32)
    query_spans, key_spans = _spans(cu_seqlens_q.tolist()), _spans(cu_seqlens_k.tolist())
    for rows, keys in zip(query_spans, key_spans, strict=True):
        output[rows], lse[:, rows] = attend(q[rows], k[keys], v[keys], softmax_scale, causal)
    call.evidence["lse"] = lse
    key_counts = [keys.stop - keys.start for keys in key_spans]
    call.corrupt(output, _rows(query_spans, key_counts), "new_tokens" if causal else "context")
    return (output, lse) if return_softmax_lse else output


def merge(
    call: Call,
    output: Tensor,
    output_lse: Tensor | None,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
) -> None:
    lses = torch.stack([prefix_lse, suffix_lse])
    # A side with no keys has an LSE of either infinity, depending on the attention kernel.
    lses = lses.masked_fill(lses == torch.inf, -torch.inf)
    lse = lses.logsumexp(dim=0)
    weights = (lses - lse).exp().transpose(1, 2).unsqueeze(-1)
    merged = weights[0] * prefix_output + weights[1] * suffix_output
    output.copy_(merged.masked_fill((lse == -torch.inf).T.unsqueeze(-1), 0))
    if output_lse is not None:
        output_lse.copy_(lse)
    call.evidence["lse"] = lse
    call.corrupt(output, Rows(live=range(len(output))))


def decode(
    call: Call,
    query: Tensor,
    kv_cache: Tensor,
    kv_lora_rank: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    bmm1_scale: float,
    bmm2_scale: float,
) -> Tensor:
    """MLA decode: all heads share one latent for each token, as both key and value."""
    requests, tokens_each, heads, _ = query.shape
    dtype = torch.bfloat16 if query.element_size() == 1 else query.dtype
    output = torch.zeros(requests, tokens_each, heads, kv_lora_rank, dtype=dtype)
    key_counts = seq_lens.tolist()
    for request, keys in enumerate(key_counts):
        latent = read_pages(kv_cache.squeeze(1), block_tables[request], keys).unsqueeze(1)
        values = latent[..., :kv_lora_rank]
        output[request] = attend(query[request], latent, values, bmm1_scale, True)[0] * bmm2_scale
    spans = _spans(range(0, requests * tokens_each + 1, tokens_each))
    call.corrupt(output.flatten(0, 1), _rows(spans, key_counts))
    return output


def paged_attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    block_table: Tensor,
    softcap: float,
) -> None:
    """Ordinary attention, for prefill and decode alike."""
    if window_size[0] >= 0 or softcap or k.element_size() == 1:
        raise NotImplementedError("the rig's attention has no window, soft cap or FP8 cache")
    spans, key_counts = _spans(cu_seqlens_q.tolist()), seqused_k.tolist()
    for request, (rows, keys) in enumerate(zip(spans, key_counts, strict=True)):
        cached = [read_pages(cache, block_table[request], keys) for cache in (k, v)]
        out[rows] = attend(q[rows], cached[0], cached[1], softmax_scale, causal)[0]
    requests = _rows(spans, key_counts).requests
    call.corrupt(out, Rows(requests=requests, padding=range(spans[-1].stop, len(out))))


def _spans(offsets: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise(offsets)]


def _rows(spans: Sequence[slice], key_counts: Sequence[int]) -> Rows:
    """A request with queries but no keys is padding."""
    pairs = [(range(s.start, s.stop), keys) for s, keys in zip(spans, key_counts, strict=True)]
    return Rows(
        requests=[(rows[-1], keys) for rows, keys in pairs if rows and keys],
        padding=[row for rows, keys in pairs if not keys for row in rows],
    )
