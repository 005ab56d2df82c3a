"""Rebuilds the paged cache, and the tables by which a kernel finds each request's pages."""

import itertools

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS
from nanprobe.operations.common.call import Call, integer, real, require_bounds


def add_cache(call: Call, snapshot: Snapshot) -> None:
    """Add a KV cache that ends at the table's last block."""
    pages, table = snapshot.operand("kv_cache"), snapshot.operand("block_table").tensor
    if pages.tensor.dtype not in FLOATS:
        raise UnavailableError("the KV cache mixes number formats, which these kernels do not read")
    ids = snapshot.operand("block_ids").tensor.tolist()
    blocks = pages.source.shape[0] if pages.source else max(ids) + 1
    lengths, size = snapshot.operand("seq_lens").tensor, integer(snapshot, "page_size")
    count = len(query_starts(snapshot)) - 1
    table, lengths = table[:count], lengths[:count]
    is_live = torch.arange(table.shape[1]) * size < lengths[:, None]
    is_valid = (table >= 0) & (table < blocks)
    if (is_live & ~is_valid).any() or int(lengths.max()) > table.shape[1] * size:
        raise UnavailableError("the block table points outside the cache, so a kernel would too")
    if missing := set(table[is_live].tolist()) - set(ids):
        call.notes.append(f"Zeros stand for {len(missing):,} KV pages that were not kept.")
    strides = pages.source.strides if pages.source else [*pages.tensor.stride()]
    if len(strides) != pages.tensor.dim():
        raise UnavailableError("the cache's strides do not fit its pages")
    call.add_scattered("kv_cache", pages, ids, [0, *table[is_valid].unique().tolist()], strides)


def query_starts(snapshot: Snapshot) -> list[int]:
    """List where each request's rows start, without the unused end of the index buffer."""
    rows = len(snapshot.operand("output").tensor)
    starts = require_bounds(snapshot, "query_start_loc", rows)
    starts = starts[: max(starts.index(starts[-1]), 1) + 1]
    held = (len(snapshot.operand(name).tensor) for name in ("seq_lens", "block_table"))
    if min(held) < len(starts) - 1:
        raise UnavailableError("some requests have no length or no block table")
    return starts


def longest_query(starts: list[int]) -> int:
    return max(stop - start for start, stop in itertools.pairwise(starts))


def bounds(snapshot: Snapshot) -> dict[str, int]:
    """Give the bounds that the kernel was told. A graph freezes them above the true lengths."""
    starts = query_starts(snapshot)
    longest = int(snapshot.operand("seq_lens").tensor[: len(starts) - 1].max())
    return {
        "max_seqlen_q": max(integer(snapshot, "max_query_len", 0), longest_query(starts)),
        "max_seqlen_k": max(integer(snapshot, "max_seq_len", 0), longest),
    }


def in_cache_format(snapshot: Snapshot, query: Saved) -> Saved:
    """Quantise a query, for a kernel that needs it in FP8 when the cache is."""
    dtype = snapshot.operand("kv_cache").tensor.dtype
    if dtype not in FLOATS or dtype.itemsize > 1 or query.tensor.element_size() == 1:
        return query
    limit, scaled = torch.finfo(dtype).max, query.tensor.float() / real(snapshot, "q_scale")
    return Saved(scaled.clamp(-limit, limit).to(dtype), query.role)


def add_table_for_each_row(call: Call, snapshot: Snapshot, causal: bool) -> None:
    """Add a block table with an entry for each row. Padding rows get no keys."""
    starts = torch.tensor(query_starts(snapshot))
    rows = torch.arange(len(snapshot.operand("output").tensor))
    owners = torch.searchsorted(starts[1:], rows, right=True).clamp(max=len(starts) - 2)
    is_padding = rows >= starts[-1]
    table, lengths = (snapshot.operand(name).tensor for name in ("block_table", "seq_lens"))
    later = (starts[owners + 1] - 1 - rows).to(lengths.dtype) * causal
    call.add("block_table", table[owners].masked_fill(is_padding[:, None], 0))
    call.add("seq_lens", (lengths[owners] - later).clamp(min=0).masked_fill(is_padding, 0))


def add_table_for_each_request(call: Call, snapshot: Snapshot, with_padding: bool = False) -> None:
    """Add a block table with an entry for each request. Padding gets no rows and no keys."""
    count = len(query_starts(snapshot)) - 1
    starts = snapshot.operand("query_start_loc").tensor
    starts = starts if with_padding else starts[: count + 1]
    call.add("query_start_loc", starts)
    for name in ("block_table", "seq_lens"):
        live = snapshot.operand(name).tensor[:count]
        padding = live.new_zeros(len(starts) - 1 - count, *live.shape[1:])
        call.add(name, torch.cat([live, padding]) if len(padding) else live)
