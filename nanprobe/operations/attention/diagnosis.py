"""Looks for an attention call's fault in the KV cache, and notes facts that hint at kernel bugs."""

import math
from dataclasses import dataclass, field, replace

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident import Cause, Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import non_finite
from nanprobe.operations.attention import KV_WRITE, OPERATIONS
from nanprobe.operations.attention.reference import (
    PagedRequest,
    bad_cache_rows,
    paged_requests,
    prefill_requests,
)
from nanprobe.operations.common.diagnosis import (
    Diagnosis,
    Finding,
    describe,
    large_offsets,
    own_rows,
    pieces,
)
from nanprobe.text import numbered

_PAGES = 256  # examined at a time
_TILE = 256  # the most keys that a kernel loads at once


@dataclass
class _Slots:
    """Bad KV slots, as the offsets in each block."""

    earlier: dict[int, list[int]] = field(default_factory=dict)
    written: dict[int, list[int]] = field(default_factory=dict)
    unused: dict[int, list[int]] = field(default_factory=dict)


def _bad_weights(snapshot: Snapshot) -> list[str]:
    """A sink of -Inf is how vLLM says that a head has none."""
    if sinks := snapshot.tensors.get("sinks"):
        tensors = snapshot.tensors | {"sinks": replace(sinks, masked=True)}
        snapshot = replace(snapshot, tensors=tensors)
    return Diagnosis().bad_weights(snapshot)


def _examine_cache(snapshot: Snapshot) -> Finding | None:
    """Look for non-finite KV slots: earlier steps' first, then this step's, then unused ones."""
    gathered = [
        f"Gathered from the cache, {sentence}"
        for name, saved in snapshot.with_role(Role.CACHE).items()
        if saved.axis != "blocks"
        if (sentence := describe(snapshot, name, _rows_read(snapshot, name)))
    ]
    if gathered:
        return Finding(Cause.CACHE, gathered)
    if "kv_cache" not in snapshot.tensors:
        return None
    try:
        slots = _bad_slots(snapshot)
    except UnavailableError as error:
        return Finding(Cause.UNKNOWN, [f"The KV cache cannot be examined, because {error}."])
    if slots.earlier:
        found = [f"Slots from earlier steps are non-finite: {_listed(slots.earlier)}."]
        return Finding(Cause.CACHE, found)
    if slots.written:
        found = [f"This step's finite inputs were stored as non-finite: {_listed(slots.written)}."]
        scale = _bad_scale(snapshot) or Finding(Cause.COMPUTED, [])
        return Finding(scale.cause, found + scale.evidence, blames_write=True)
    if slots.unused:
        found = [
            f"The live slots are finite, but unused ones are not: {_listed(slots.unused)}.",
            "Suspected: a kernel that weights whole pages gets NaN from zero times NaN.",
        ]
        return Finding(Cause.CACHE_TAIL, found, in_null_block=0 in slots.unused)
    return None


def _rows_read(snapshot: Snapshot, name: str) -> torch.Tensor:
    """Give the rows of an operand that the bad rows read. A prefill reads its request's keys."""
    saved = snapshot.tensors[name]
    if saved.axis != "keys" or not {"cu_seqlens_q", "cu_seqlens_k"} <= snapshot.tensors.keys():
        return own_rows(snapshot, name)
    kept = saved.row_numbers()
    is_read = torch.zeros(len(kept), dtype=torch.bool)
    for _, _, keys in prefill_requests(snapshot, snapshot.bad_row_numbers):
        is_read |= (kept >= keys.start) & (kept < keys.stop)
    return kept[is_read]


def _bad_scale(snapshot: Snapshot) -> Finding | None:
    if not str(snapshot.scalars.get("kv_cache_dtype")).startswith("fp8"):
        return None
    for name in ("k_scale", "v_scale"):
        scale = float(snapshot.scalars.get(name, 1))
        if scale == 0 or not math.isfinite(scale):
            return Finding(
                Cause.BAD_WEIGHT, [f"The cache write divides by {name}, which is {scale}."]
            )
    return None


def _bad_slots(snapshot: Snapshot) -> _Slots:
    damage, slots = _damage(snapshot), _Slots()
    size, split = snapshot.scalars["page_size"], snapshot.scalars.get("pages_per_block") or 1
    ids = snapshot.tensors["block_ids"].tensor.tolist()
    is_bad = damage.any(-1)
    for request in paged_requests(snapshot, snapshot.held_bad_rows()):
        cached, oldest = request.length - request.query_len, request.oldest_key(snapshot)
        pages = list(enumerate(zip(request.blocks, request.places, strict=True)))
        if request.references_null_block and 0 in ids:
            pages.append((len(pages), (0, ids.index(0))))
        # The table still names the pages that a window has left, which now are other requests'.
        for index, (page, place) in pages[max(oldest - _TILE, 0) // size :]:
            if place is None:
                continue
            block, part = divmod(page, split)
            for offset in is_bad[place].nonzero()[:, 0].tolist():
                position = index * size + offset
                if oldest <= position < request.length:
                    kind = slots.earlier if position < cached else slots.written
                    kind.setdefault(block, []).append(part * size + offset)
                elif _could_explain(snapshot, request, damage[place, offset]):
                    slots.unused.setdefault(block, []).append(part * size + offset)
    return slots


def _damage(snapshot: Snapshot) -> torch.Tensor:
    """Flag the non-finite KV slots, as pages by slots by key heads."""
    found = []
    for pages in snapshot.tensors["kv_cache"].tensor.split(_PAGES):
        bad = bad_cache_rows(pages, snapshot.scalars.get("kv_cache_dtype"))
        if bad is None:
            raise UnavailableError(
                f"the format {snapshot.scalars.get('kv_cache_dtype')} is not known"
            )
        bad = bad[..., None] if bad.dim() == 2 else bad
        found.append(bad.transpose(1, 2) if snapshot.scalars.get("slot_axis") == 2 else bad)
    return torch.cat(found)


def _could_explain(snapshot: Snapshot, request: PagedRequest, key_heads: torch.Tensor) -> bool:
    """Whether the bad slots fit the damage: each must have spoiled every head that shares it."""
    output = snapshot.tensors.get("output")
    if output is None or output.head is not None or output.tensor.dim() != 3:
        return True
    for _, values in pieces(output, request.rows):
        bad_heads = non_finite(values).any(-1).view(len(values), len(key_heads), -1)
        if (bad_heads.all(-1) & key_heads).any():
            return True
    return False


def _listed(slots: dict[int, list[int]]) -> str:
    names = [
        f"{f'block {block}' if block else 'the null block'}, {numbered('offset', set(offsets))}"
        for block, offsets in list(slots.items())[:4]
    ]
    return "; ".join(names) + (f"; and {len(slots) - 4} more blocks" if len(slots) > 4 else "")


def _notes(snapshot: Snapshot) -> list[str]:
    found = [*_empty_sides(snapshot), *large_offsets(snapshot, _last_block(snapshot))]
    if count := snapshot.scalars.get("bad_block_ids"):
        found.append(f"{count} entries of the block table point outside the mapped cache.")
    return found


def _empty_sides(snapshot: Snapshot) -> list[str]:
    found = []
    for side in ("prefix", "suffix"):
        if saved := snapshot.tensors.get(f"{side}_lse"):
            parts = pieces(saved, snapshot.held_bad_rows())
            rows = [row for numbers, lse in parts for row in numbers[lse.isinf().all(1)].tolist()]
            if rows:
                found.append(
                    f"The {side} has no keys for {numbered('row', rows)}: its LSE is infinite "
                    "there, and the merge must give it no weight."
                )
    return found


def _last_block(snapshot: Snapshot) -> int:
    """Find the highest KV block that the bad rows read, or 0 if the call has no paged cache."""
    try:
        requests = list(paged_requests(snapshot, snapshot.bad_row_numbers))
    except UnavailableError:
        return 0
    kept = (zip(request.blocks, request.places, strict=True) for request in requests)
    return max((block for pages in kept for block, place in pages if place is not None), default=0)


_ATTENTION = Diagnosis(
    bad_weights=_bad_weights, rows_read=_rows_read, stored_state=_examine_cache, notes=_notes
)
DIAGNOSES = dict.fromkeys(OPERATIONS, _ATTENTION) | {KV_WRITE: Diagnosis(stored_state=_bad_scale)}
