"""Attention over a paged cache: MLA decode, and ordinary attention.

Only live slots are read. Whatever lies past a request's length, or outside its window, is not.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics import cache_rows
from nanprobe.numerics.formats import as_integers
from nanprobe.numerics.fp8 import is_fp8
from nanprobe.reference.base import (
    Reach,
    Stages,
    UnavailableError,
    operand,
    optional,
    rows_of,
    scalar,
)
from nanprobe.reference.pages import PagedRequest, paged_requests
from nanprobe.reference.softmax import KEYS, Keys, Scoring, attend, joined

_Split = Callable[[Tensor], tuple[Tensor, Tensor]]  # cache rows into keys and values


def mla_decode(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    """All heads share one latent for each token. It is the key, and its first part the value."""
    names = ["query"] if "query" in snapshot.tensors else ["query_nope", "query_rope"]
    queries = torch.cat([rows_of(snapshot, name, rows, dtype) for name in names], -1)
    rank, value_scale = scalar(snapshot, "kv_lora_rank"), _scale(snapshot, "kv_cache", "k_scale")
    scale = float(scalar(snapshot, "softmax_scale"))
    scale *= _scale(snapshot, names[0], "q_scale") * value_scale
    if snapshot.scalars.get("bmm1_scale") is not None:  # the kernel was given the products
        scale, value_scale = (float(scalar(snapshot, f"bmm{each}_scale")) for each in (1, 2))
    scoring = Scoring(scale, bool(scalar(snapshot, "causal")), _window(snapshot))
    stages = _attend(snapshot, rows, queries, scoring, lambda slots: (slots, slots[..., :rank]))
    return stages | {"output": stages["output"] * value_scale}


def attention(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    saved, size = operand(snapshot, "q"), scalar(snapshot, "head_size")
    heads = key_heads = slice(None)
    if saved.head is not None:
        if saved.source is None:
            raise UnavailableError("the snapshot keeps one head, and does not say of how many")
        key_head = saved.head * _pages(snapshot).shape[2] // saved.source.shape[1]
        heads, key_heads = slice(saved.head, saved.head + 1), slice(key_head, key_head + 1)
    sinks, slopes = optional(snapshot, "sinks"), None
    if snapshot.scalars.get("has_alibi"):
        slopes = operand(snapshot, "alibi_slopes").tensor[heads].to(dtype)
    scale = float(scalar(snapshot, "softmax_scale"))
    scoring = Scoring(
        scale * _scale(snapshot, "q", "q_scale") * _scale(snapshot, "kv_cache", "k_scale"),
        bool(scalar(snapshot, "causal")),
        _window(snapshot),
        snapshot.scalars.get("soft_cap"),
        None if sinks is None else sinks[heads].to(dtype),
        slopes,
    )

    def split(slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots[:, key_heads, :size], slots[:, key_heads, size:]

    stages = _attend(snapshot, rows, rows_of(snapshot, "q", rows, dtype), scoring, split)
    return stages | {"output": stages["output"] * _scale(snapshot, "kv_cache", "v_scale")}


def reach(snapshot: Snapshot, rows: Tensor) -> Reach:
    """A request that lacks pages is computed over the others. Bad pages are the first kept."""
    kept, exact, why = [rows[:0]], [rows[:0]], None
    for request in paged_requests(snapshot, rows):
        is_kept = _places(snapshot, request)[1] >= 0
        if not is_kept.all():
            why = f"only {int(is_kept.sum()):,} of a request's {len(is_kept):,} KV pages were kept"
        elif len(request.blocks) * scalar(snapshot, "page_size") < request.length:
            why = "a request is longer than its block table"
        else:
            exact.append(request.rows)
        if is_kept.any() or not len(is_kept):
            kept.append(request.rows)
    return Reach(torch.cat(kept), torch.cat(exact), why)


def _attend(
    snapshot: Snapshot, rows: Tensor, queries: Tensor, scoring: Scoring, split: _Split
) -> Stages:
    width = split(_values(snapshot, _pages(snapshot)[:1, 0], queries.dtype))[1].shape[-1]
    parts = []
    for request in paged_requests(snapshot, rows):
        pieces = _pieces(snapshot, request, queries.dtype, split)
        own = queries[torch.searchsorted(rows, request.rows)]
        parts.append(attend(own, _positions(request), pieces, width, scoring))
    stages = joined(parts, rows)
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
    """The numbers of the pages that the rows can see, and where each lies, or -1."""
    places = request.rows.new_tensor([-1 if each is None else each for each in request.places])
    window, size = _window(snapshot), scalar(snapshot, "page_size")
    first = max(0, int(_positions(request)[0]) - window + 1) // size if window else 0
    return torch.arange(len(places))[first:], places[first:]


def _positions(request: PagedRequest) -> Tensor:
    """A request's queries are its last tokens."""
    return request.length - (request.query_stop - request.rows)


def _pages(snapshot: Snapshot) -> Tensor:
    """As pages by slots by key heads by width."""
    pages = operand(snapshot, "kv_cache").tensor
    pages = pages.unsqueeze(2) if pages.dim() == 3 else pages
    pages = pages.transpose(1, 2) if snapshot.scalars.get("slot_axis") == 2 else pages
    if pages.shape[1] != scalar(snapshot, "page_size"):
        raise UnavailableError("the saved pages are not of the recorded page size")
    return pages


def _values(snapshot: Snapshot, slots: Tensor, dtype: torch.dtype) -> Tensor:
    name = snapshot.scalars.get("kv_cache_dtype")
    if (values := cache_rows.values(slots, name, dtype)) is None:
        raise UnavailableError(f"the layout of the cache format {name} is not known")
    return values


def _scale(snapshot: Snapshot, tensor: str, name: str) -> float:
    """A layer has scales whether or not it uses them."""
    return float(scalar(snapshot, name)) if is_fp8(operand(snapshot, tensor).tensor) else 1.0


def _window(snapshot: Snapshot) -> int | None:
    window = snapshot.scalars.get("sliding_window")
    return int(window) if window and window > 0 else None
