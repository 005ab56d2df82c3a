"""Attention in plain torch: MLA's prefill, merge, decode and cache write, and ordinary attention.

Only live KV slots are read. Those past a request's length, or outside its window, are not.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics import fp8
from nanprobe.numerics.formats import FLOATS, as_integers, non_finite
from nanprobe.operations.attention import ATTENTION, KV_WRITE, MERGE, MLA_DECODE, MLA_PREFILL
from nanprobe.operations.common.reference import Reach, Reference, Stages, require_room

_PREFIX = {"prefix_output", "prefix_lse"}
_Split = Callable[[Tensor], tuple[Tensor, Tensor]]  # cache rows into keys and values
KEYS = 2048  # at a time
_SCORES = 1 << 21  # at a time
# The latent, a scale for each quarter of it, and the rotary part.
_DS_MLA = ((torch.float8_e4m3fn, 512), (torch.float32, 4), (torch.bfloat16, 64))


class Keys(NamedTuple):
    """Some of a request's tokens, in order. Keys and values are [tokens, key heads, width]."""

    positions: Tensor
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Scoring:
    scale: float
    causal: bool = True
    window: int | None = None  # how many keys a query sees, its own included
    soft_cap: float | None = None
    sinks: Tensor | None = None  # for each head, the score of a key that has no value
    slopes: Tensor | None = None  # ALiBi's, for each head

    def hides(self, distance: Tensor) -> Tensor:
        """Flag the keys that a query may not see. `distance` is its position minus the key's."""
        hidden = (distance < 0) & self.causal
        return hidden | (distance.abs() >= self.window) if self.window else hidden


@dataclass(frozen=True)
class PagedRequest:
    rows: Tensor  # the rows asked for that it owns
    query_stop: int
    query_len: int
    length: int
    blocks: list[int]  # physical ids, in order
    places: list[int | None]  # where each lies in the saved pages; None if it was not kept
    references_null_block: bool  # in its table's entries past the length

    def oldest_key(self, snapshot: Snapshot) -> int:
        """Give the position of the first key that `rows` see."""
        window = _window(snapshot)
        return max(0, int(_positions(self)[0]) - window + 1) if window else 0


def _mla_prefill(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    """Compute an MLA prefill. New tokens attend causally, and a context chunk is not masked."""
    scoring = Scoring(float(snapshot.scalar("softmax_scale")), bool(snapshot.scalar("causal")))
    parts = []
    for own, query_stop, key_rows in prefill_requests(snapshot, rows):
        keys, values = (_keys(snapshot, name, key_rows) for name in ("k", "v"))
        # The causal mask is aligned so that a request's last query sees its last key.
        positions = len(key_rows) - (query_stop - own)
        pieces = (
            Keys(torch.arange(start, start + len(key)), key.to(dtype), value.to(dtype))
            for start, key, value in zip(
                itertools.count(0, KEYS), keys.split(KEYS), values.split(KEYS), strict=False
            )
        )
        queries = snapshot.rows_of("q", own, dtype)
        parts.append(_attend(queries, positions, pieces, values.shape[-1], scoring))
    stages = _joined(parts, rows)
    return stages | {"lse": stages["lse"] / math.log(snapshot.scalars.get("lse_base", math.e))}


def prefill_requests(snapshot: Snapshot, rows: Tensor) -> Iterator[tuple[Tensor, int, range]]:
    """Yield, for each request with some of `rows`: those rows, its last query's end, its keys."""
    queries = itertools.pairwise(snapshot.operand("cu_seqlens_q").tensor.tolist())
    keys = itertools.pairwise(snapshot.operand("cu_seqlens_k").tensor.tolist())
    for (start, stop), key_bounds in zip(queries, keys, strict=False):
        if len(own := rows[(rows >= start) & (rows < stop)]):
            yield own, stop, range(*key_bounds)


def _keys(snapshot: Snapshot, name: str, rows: range) -> Tensor:
    saved = snapshot.operand(name)
    start, stop = rows.start - saved.first_row, rows.stop - saved.first_row
    if not 0 <= start <= stop <= len(saved.tensor):
        raise UnavailableError(f"cu_seqlens_k points outside the rows of {name} that were kept")
    return saved.tensor[start:stop]


def _merge(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    if any(map(snapshot.is_overwritten, snapshot.tensors.keys() & _PREFIX)):
        raise UnavailableError("the merge ran in place, and overwrote its prefix")
    sides = ("prefix", "suffix")
    sums = torch.stack([snapshot.rows_of(f"{side}_lse", rows, dtype) for side in sides])
    parts = torch.stack([snapshot.rows_of(f"{side}_output", rows, dtype) for side in sides])
    empty = sums.isinf()[..., None]  # backends write either sign for "no keys"
    masked = sums[..., None].masked_fill(empty, -torch.inf)
    stages = {"output": (masked.softmax(0) * parts).masked_fill(empty, 0).sum(0)}
    return {"lse": masked.logsumexp(0).masked_fill(empty.all(0), 0).squeeze(-1)} | stages


def _write_cache(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    """Compute what the slots should hold. A format with scales in each row is not rounded."""
    names = ("k", "v") if "k" in snapshot.tensors else ("kv_c", "k_pe")
    parts = [snapshot.rows_of(name, rows, dtype).flatten(1) for name in names]
    entries, stored = torch.cat(parts, 1), snapshot.operand("output").tensor
    if fp8.is_fp8(stored):
        entries = fp8.rounded(entries / float(snapshot.scalar("k_scale")), stored.dtype)
    return {"output": entries}


def _written_rows(snapshot: Snapshot, rows: Tensor) -> Reach:
    written = rows[snapshot.rows_of("slot_mapping", rows, torch.int64) >= 0]
    return Reach(written, written, "a row with no slot is not written")


def paged_requests(snapshot: Snapshot, rows: Tensor) -> Iterator[PagedRequest]:
    """Yield the requests that own some of `rows`."""
    starts, lengths, ids = (
        snapshot.operand(name).tensor.tolist()
        for name in ("query_start_loc", "seq_lens", "block_ids")
    )
    table, page_size = snapshot.operand("block_table").tensor, snapshot.scalar("page_size")
    places = {block: place for place, block in enumerate(ids)}
    for (start, stop), length, row in zip(itertools.pairwise(starts), lengths, table, strict=False):
        if len(own := rows[(rows >= start) & (rows < stop)]):
            blocks = row[: -(-max(length, 0) // page_size)].tolist()
            kept = [*map(places.get, blocks)]
            has_null = bool((row[len(blocks) :] == 0).any())
            yield PagedRequest(own, stop, stop - start, length, blocks, kept, has_null)


def _mla_decode(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    """Compute an MLA decode. All heads share each token's latent, as both key and value."""
    names = ["query"] if "query" in snapshot.tensors else ["query_nope", "query_rope"]
    queries = torch.cat([snapshot.rows_of(name, rows, dtype) for name in names], -1)
    rank = snapshot.scalar("kv_lora_rank")
    value_scale = _scale(snapshot, "kv_cache", "k_scale")
    scale = float(snapshot.scalar("softmax_scale"))
    scale *= _scale(snapshot, names[0], "q_scale") * value_scale
    if snapshot.scalars.get("bmm1_scale") is not None:  # the kernel was given the products
        scale, value_scale = (float(snapshot.scalar(f"bmm{each}_scale")) for each in (1, 2))
    scoring = Scoring(scale, bool(snapshot.scalar("causal")), _window(snapshot))
    stages = _attend_to_pages(
        snapshot, rows, queries, scoring, lambda slots: (slots, slots[..., :rank])
    )
    return stages | {"output": stages["output"] * value_scale}


def _paged_attention(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    saved, size = snapshot.operand("q"), snapshot.scalar("head_size")
    heads = key_heads = slice(None)
    if saved.head is not None:
        if saved.source is None:
            raise UnavailableError("the snapshot keeps one head, and does not say of how many")
        key_head = saved.head * _pages(snapshot).shape[2] // saved.source.shape[1]
        heads, key_heads = slice(saved.head, saved.head + 1), slice(key_head, key_head + 1)
    sinks, slopes = snapshot.optional_weight("sinks"), None
    if snapshot.scalars.get("has_alibi"):
        slopes = snapshot.operand("alibi_slopes").tensor[heads].to(dtype)
    scale = float(snapshot.scalar("softmax_scale"))
    scoring = Scoring(
        scale * _scale(snapshot, "q", "q_scale") * _scale(snapshot, "kv_cache", "k_scale"),
        bool(snapshot.scalar("causal")),
        _window(snapshot),
        snapshot.scalars.get("soft_cap"),
        None if sinks is None else sinks[heads].to(dtype),
        slopes,
    )

    def split(slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots[:, key_heads, :size], slots[:, key_heads, size:]

    stages = _attend_to_pages(snapshot, rows, snapshot.rows_of("q", rows, dtype), scoring, split)
    return stages | {"output": stages["output"] * _scale(snapshot, "kv_cache", "v_scale")}


def _rows_with_pages(snapshot: Snapshot, rows: Tensor) -> Reach:
    """Find the computable rows. With pages missing, they use the rest and are not exact."""
    kept, exact, why = [rows[:0]], [rows[:0]], None
    for request in paged_requests(snapshot, rows):
        is_kept = _places(snapshot, request)[1] >= 0
        if not is_kept.all():
            why = f"only {int(is_kept.sum()):,} of a request's {len(is_kept):,} KV pages were kept"
        elif len(request.blocks) * snapshot.scalar("page_size") < request.length:
            why = "a request is longer than its block table"
        else:
            exact.append(request.rows)
        if is_kept.any() or not len(is_kept):
            kept.append(request.rows)
    return Reach(torch.cat(kept), torch.cat(exact), why)


def _attend_to_pages(
    snapshot: Snapshot, rows: Tensor, queries: Tensor, scoring: Scoring, split: _Split
) -> Stages:
    width = split(_values(snapshot, _pages(snapshot)[:1, 0], queries.dtype))[1].shape[-1]
    parts = []
    for request in paged_requests(snapshot, rows):
        pieces = _pieces(snapshot, request, queries.dtype, split)
        own = queries[torch.searchsorted(rows, request.rows)]
        parts.append(_attend(own, _positions(request), pieces, width, scoring))
    stages = _joined(parts, rows)
    del stages["lse"]  # these kernels return none
    return stages


def _pieces(
    snapshot: Snapshot, request: PagedRequest, dtype: torch.dtype, split: _Split
) -> Iterator[Keys]:
    pages, (numbers, places) = _pages(snapshot), _places(snapshot, request)
    if len(places) and not (places >= 0).any():
        raise UnavailableError("none of a request's KV pages was kept")
    numbers, places, size = numbers[places >= 0], places[places >= 0], pages.shape[1]
    step = max(1, KEYS // size)
    for start in range(0, len(places), step):
        positions = (numbers[start : start + step, None] * size + torch.arange(size)).flatten()
        positions = positions[positions < request.length]
        slots = as_integers(pages)[places[start : start + step]].flatten(0, 1)[: len(positions)]
        yield Keys(positions, *split(_values(snapshot, slots.view(pages.dtype), dtype)))


def _places(snapshot: Snapshot, request: PagedRequest) -> tuple[Tensor, Tensor]:
    """List the pages that the rows can see, and each one's index in the snapshot, or -1."""
    places = request.rows.new_tensor([-1 if each is None else each for each in request.places])
    first = request.oldest_key(snapshot) // snapshot.scalar("page_size")
    return torch.arange(len(places))[first:], places[first:]


def _positions(request: PagedRequest) -> Tensor:
    """Give the queries' positions, which are the last of their request."""
    return request.length - (request.query_stop - request.rows)


def _pages(snapshot: Snapshot) -> Tensor:
    """View the saved cache as pages by slots by key heads by width."""
    pages = snapshot.operand("kv_cache").tensor
    pages = pages.unsqueeze(2) if pages.dim() == 3 else pages
    pages = pages.transpose(1, 2) if snapshot.scalars.get("slot_axis") == 2 else pages
    if pages.shape[1] != snapshot.scalar("page_size"):
        raise UnavailableError("the saved pages are not of the recorded page size")
    return pages


def _values(snapshot: Snapshot, slots: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Decode KV slots, and apply the scales that each one holds, if its format has any."""
    if slots.dtype in FLOATS:
        return slots.to(dtype)
    name = snapshot.scalars.get("kv_cache_dtype")
    if not (parts := _mixed_parts(slots, name)):
        raise UnavailableError(f"the layout of the cache format {name} is not known")
    latent, scales, rotary = (part.to(dtype) for part in parts)
    scaled = latent.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]
    return torch.cat([scaled.flatten(-2), rotary], -1)


def _scale(snapshot: Snapshot, tensor: str, name: str) -> float:
    """Read an FP8 tensor's scale. A layer records scales even where it does not use them."""
    return float(snapshot.scalar(name)) if fp8.is_fp8(snapshot.operand(tensor).tensor) else 1.0


def _window(snapshot: Snapshot) -> int | None:
    window = snapshot.scalars.get("sliding_window")
    return int(window) if window and window > 0 else None


def _attend(
    queries: Tensor, positions: Tensor, pieces: Iterable[Keys], width: int, scoring: Scoring
) -> Stages:
    """Compute attention for `queries` of [rows, heads, width]. A row with no key gives zeros."""
    rows, heads, _ = queries.shape
    require_room(rows, heads, width)
    require_room(heads, KEYS)
    peak = queries.new_full((rows, heads), -torch.inf)
    total = queries.new_zeros(rows, heads)
    if scoring.sinks is not None:
        peak[:], total[:] = scoring.sinks, 1
    output = queries.new_zeros(rows, heads, width)
    is_blind = torch.ones(rows, 1, dtype=torch.bool)
    for piece in pieces:
        block = max(1, _SCORES // max(1, heads * len(piece.keys)))
        for start in range(0, rows, block):
            own = slice(start, start + block)
            distance = positions[own, None] - piece.positions
            if (hidden := scoring.hides(distance)).all():
                continue
            is_blind[own] &= hidden.all(1, keepdim=True)
            scores = _scores(queries[own], piece.keys, distance, scoring)
            if hidden.any():
                scores.masked_fill_(hidden[:, None], -torch.inf)
            new_peak = torch.maximum(peak[own], _by_row(scores.amax(3)))
            shift = new_peak.masked_fill(new_peak.isneginf(), 0)
            decay = (peak[own] - shift).exp()
            weights = scores.sub_(_by_key_head(shift, len(scores))[..., None]).exp_()
            peak[own], total[own] = new_peak, total[own] * decay + _by_row(weights.sum(3))
            output[own] = output[own] * decay[..., None] + _mix(weights, piece.values, hidden)
    return {
        "scores": (peak * 0).masked_fill(is_blind, 0),
        "lse": (peak + total.log()).masked_fill(is_blind, 0),
        "output": (output / total[..., None]).masked_fill_(is_blind[..., None], 0),
    }


def _joined(parts: list[Stages], rows: Tensor) -> Stages:
    """Join the requests' stages into one."""
    if not parts or sum(len(part["output"]) for part in parts) != len(rows):
        raise UnavailableError("the query offsets do not give each row one request")
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _scores(queries: Tensor, keys: Tensor, distance: Tensor, scoring: Scoring) -> Tensor:
    """Compute the scores, as [key heads, rows, query heads for each, keys]."""
    grouped = _by_key_head(queries, keys.shape[1])
    scores = (grouped.flatten(1, 2) @ keys.permute(1, 2, 0)).view(*grouped.shape[:3], -1)
    scores *= scoring.scale
    if scoring.soft_cap:
        scores.div_(scoring.soft_cap).tanh_().mul_(scoring.soft_cap)
    if scoring.slopes is not None:
        scores -= scoring.slopes.view(len(scores), 1, -1, 1) * distance[:, None]
    return scores


def _mix(weights: Tensor, values: Tensor, hidden: Tensor) -> Tensor:
    def product(left: Tensor, right: Tensor) -> Tensor:
        return _by_row((left.flatten(1, 2) @ right.transpose(0, 1)).unflatten(1, left.shape[1:3]))

    mixed = product(weights, values)
    if hidden.any() and mixed.isnan().any():
        # A weight of zero does not cancel a NaN, and a row must not see a value that is hidden.
        is_bad, seen = ~values.isfinite(), (~hidden)[:, None].expand_as(weights)
        spoiled = product(seen.to(values.dtype), is_bad.to(values.dtype)) > 0
        return mixed.where(spoiled, product(weights, values.masked_fill(is_bad, 0)))
    return mixed


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    return torch.unflatten(tensor, 1, (key_heads, -1)).transpose(0, 1)


def _by_row(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(1, 2)


def bad_cache_rows(rows: Tensor, cache_dtype: object) -> Tensor | None:
    """Flag the cache rows with a non-finite value. Return None for an unknown format."""
    parts = [rows] if rows.dtype in FLOATS else _mixed_parts(rows, cache_dtype)
    return torch.stack([non_finite(part).any(-1) for part in parts]).any(0) if parts else None


def _mixed_parts(rows: Tensor, cache_dtype: object) -> list[Tensor]:
    sizes = [dtype.itemsize * count for dtype, count in _DS_MLA]
    if (cache_dtype, rows.dtype, rows.shape[-1]) != ("fp8_ds_mla", torch.uint8, sum(sizes)):
        return []
    pieces = zip(rows.split(sizes, -1), _DS_MLA, strict=True)
    return [piece.contiguous().view(dtype) for piece, (dtype, _) in pieces]


REFERENCES = {
    MLA_PREFILL: Reference(_mla_prefill),
    MERGE: Reference(_merge),
    MLA_DECODE: Reference(_mla_decode, _rows_with_pages),
    ATTENTION: Reference(_paged_attention, _rows_with_pages),
    KV_WRITE: Reference(_write_cache, _written_rows, decode=_values, knows_quantized_output=True),
}
