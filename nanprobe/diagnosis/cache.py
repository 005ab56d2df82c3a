"""Looks for the fault in the KV cache: in earlier steps' slots, this step's, or unused ones."""

import math
from dataclasses import dataclass, field

import torch

from nanprobe.diagnosis import operands
from nanprobe.diagnosis.damage import numbered, pieces
from nanprobe.diagnosis.finding import Finding
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.cache_rows import bad_rows
from nanprobe.numerics.formats import non_finite
from nanprobe.reference.base import UnavailableError
from nanprobe.reference.pages import PagedRequest, paged_requests

_HOW_TO_CLEAR = (
    "With prefix caching, every request that shares those blocks fails until they are evicted. "
    "To clear them, restart the server, or POST to "
    "/reset_prefix_cache?reset_running_requests=true&reset_external=true, which exists only with "
    "VLLM_SERVER_DEV_MODE=1, and forgets the blocks without zeroing them. Bad blocks can also "
    "arrive through a KV connector."
)
_PAGES = 256  # examined at a time


@dataclass
class _Slots:
    """Bad slots, as each block's offsets."""

    earlier: dict[int, list[int]] = field(default_factory=dict)
    written: dict[int, list[int]] = field(default_factory=dict)
    unused: dict[int, list[int]] = field(default_factory=dict)


def examine(snapshot: Snapshot) -> Finding | None:
    """The inputs are known to be finite."""
    if snapshot.operation == "kv_write":
        return _bad_scale(snapshot)
    gathered = [
        name for name, saved in snapshot.with_role("cache").items() if saved.axis != "blocks"
    ]
    if found := operands.scan(snapshot, gathered):
        return Finding(
            "cache", [*(f"Gathered from the cache, {each}" for each in found), _HOW_TO_CLEAR]
        )
    if "kv_cache" not in snapshot.tensors:
        return None
    try:
        slots = _bad_slots(snapshot)
    except UnavailableError as error:
        return Finding("unknown", [f"The KV cache cannot be examined, because {error}."])
    if slots.earlier:
        found = [f"Slots from earlier steps are non-finite: {_listed(slots.earlier)}."]
        return Finding("cache", [*found, _HOW_TO_CLEAR])
    if slots.written:
        found = [f"This step's finite inputs were stored as non-finite: {_listed(slots.written)}."]
        scale = _bad_scale(snapshot) or Finding("computed", [])
        return Finding(scale.cause, found + scale.evidence, blames_write=True)
    if slots.unused:
        found = [
            f"The live slots are finite, but unused ones are not: {_listed(slots.unused)}.",
            "Suspected: a kernel that weights whole pages gets NaN from zero times NaN.",
        ]
        return Finding("cache_tail", found, in_null_block=0 in slots.unused)
    return None


def _bad_scale(snapshot: Snapshot) -> Finding | None:
    if not str(snapshot.scalars.get("kv_cache_dtype")).startswith("fp8"):
        return None
    for name in ("k_scale", "v_scale"):
        scale = float(snapshot.scalars.get(name, 1))
        if scale == 0 or not math.isfinite(scale):
            return Finding("bad_weight", [f"The cache write divides by {name}, which is {scale}."])
    return None


def _bad_slots(snapshot: Snapshot) -> _Slots:
    damage, slots = _damage(snapshot), _Slots()
    size, window = snapshot.scalars["page_size"], snapshot.scalars.get("sliding_window")
    ids = snapshot.tensors["block_ids"].tensor.tolist()
    is_bad = damage.any(-1)
    for request in paged_requests(snapshot, snapshot.held_bad_rows()):
        cached = request.length - request.query_len
        oldest = cached - window + 1 if window else 0
        pages = list(enumerate(zip(request.blocks, request.places, strict=True)))
        if request.references_null_block and 0 in ids:
            pages.append((len(pages), (0, ids.index(0))))
        for index, (block, place) in pages:
            if place is None:
                continue
            for offset in is_bad[place].nonzero()[:, 0].tolist():
                position = index * size + offset
                if oldest <= position < request.length:
                    kind = slots.earlier if position < cached else slots.written
                    kind.setdefault(block, []).append(offset)
                elif _could_explain(snapshot, request, damage[place, offset]):
                    slots.unused.setdefault(block, []).append(offset)
    return slots


def _damage(snapshot: Snapshot) -> torch.Tensor:
    """Booleans, as pages by slots by key heads."""
    found = []
    for pages in snapshot.tensors["kv_cache"].tensor.split(_PAGES):
        bad = bad_rows(pages, snapshot.scalars.get("kv_cache_dtype"))
        if bad is None:
            raise UnavailableError(
                f"the format {snapshot.scalars.get('kv_cache_dtype')} is not known"
            )
        bad = bad[..., None] if bad.dim() == 2 else bad
        found.append(bad.transpose(1, 2) if snapshot.scalars.get("slot_axis") == 2 else bad)
    return torch.cat(found)


def _could_explain(snapshot: Snapshot, request: PagedRequest, key_heads: torch.Tensor) -> bool:
    """A bad slot spoils every query head that shares it. Freed blocks are often dirty in vain."""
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
