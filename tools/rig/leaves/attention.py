"""Attention kernels: MLA prefill over ragged keys, and the merge of its partial results."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rig.leaves.injection import Call, Rows

# Bounds the score matrix, which would take a gigabyte for a prompt of 8,000 tokens.
_QUERY_BLOCK = 256


@dataclass(frozen=True)
class Extras:
    """What some models add to attention."""

    window_left: int = -1  # how many earlier keys a query sees, or -1 for all
    sinks: Tensor | None = None
    soft_cap: float = 0


PLAIN = Extras()


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, extras: Extras = PLAIN
) -> tuple[Tensor, Tensor]:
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
        if extras.soft_cap:
            scores = extras.soft_cap * (scores / extras.soft_cap).tanh()
        if extras.window_left >= 0:
            oldest = torch.arange(start, stop) + keys - queries - extras.window_left
            scores.masked_fill_(torch.arange(visible) < oldest[:, None], -torch.inf)
        if causal:
            future = torch.ones(stop - start, stop - start, dtype=torch.bool).triu(1)
            scores[..., start - stop :].masked_fill_(future, -torch.inf)
        peak = scores.amax(dim=-1, keepdim=True)
        total = scores.sub_(peak).exp_().sum(dim=-1, keepdim=True)
        output[start:stop] = (scores @ v[:, :, :visible] / total).flatten(0, 1).transpose(0, 1)
        lse[:, start:stop] = (peak + total.log()).flatten(0, 1).squeeze(-1)
    if extras.sinks is not None:
        with_sinks = torch.logaddexp(lse, extras.sinks.float()[:, None])
        return output * (lse - with_sinks).exp().T[..., None], with_sinks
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
    query_spans, key_spans = spans_of(cu_seqlens_q.tolist()), spans_of(cu_seqlens_k.tolist())
    for rows, keys in zip(query_spans, key_spans, strict=True):
        output[rows], lse[:, rows] = attend(q[rows], k[keys], v[keys], softmax_scale, causal)
    call.evidence["lse"] = lse
    key_counts = [keys.stop - keys.start for keys in key_spans]
    part = "new_tokens" if causal else "context"
    call.corrupt(
        output, rows_of(query_spans, key_counts), part, lse.T if return_softmax_lse else None
    )
    return (output, lse) if return_softmax_lse else output


def ragged_prefill(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    bmm1_scale: float,
    bmm2_scale: float,
    window_left: int,
    is_causal: bool,
    return_lse: bool,
    out: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    """TRT-LLM's form of `prefill`, whose log-sum-exp is [tokens, heads] and in base 2."""
    if window_left >= 0 or bmm2_scale != 1:
        raise NotImplementedError("the rig's prefill has no window or output scale")
    offsets = (cum_seq_lens_q, cum_seq_lens_kv)
    result = prefill(call, query, key, value, *offsets, bmm1_scale, is_causal, return_lse, out)
    lse = call.evidence["lse"] = (call.evidence["lse"].T / math.log(2)).contiguous()
    return (result[0], lse) if return_lse else result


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
    if call.has_defect("unguarded"):
        # Exact while the prefix has keys. Without any, it is -inf + inf.
        lse = prefix_lse + torch.nn.functional.softplus(suffix_lse - prefix_lse)
    else:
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


def spans_of(offsets: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise(offsets)]


def rows_of(spans: Sequence[slice], key_counts: Sequence[int]) -> Rows:
    """A request with queries but no keys is padding."""
    pairs = [(range(s.start, s.stop), keys) for s, keys in zip(spans, key_counts, strict=True)]
    return Rows(
        requests=[(rows[-1], keys) for rows, keys in pairs if rows and keys],
        padding=[row for rows, keys in pairs if not keys for row in rows],
    )
