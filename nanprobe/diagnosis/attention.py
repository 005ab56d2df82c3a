"""Facts about an attention call that point at a kind of kernel bug. They never change the cause."""

import torch

from nanprobe.diagnosis.damage import numbered, pieces
from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import UnavailableError
from nanprobe.reference.pages import paged_requests

_INT32 = 1 << 31


def notes(snapshot: Snapshot) -> list[str]:
    found = [*_empty_sides(snapshot), *_large_offsets(snapshot)]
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


def _large_offsets(snapshot: Snapshot) -> list[str]:
    found = []
    for name, saved in snapshot.tensors.items():
        if saved.source is None or not (last := _last_index(snapshot, saved.axis)):
            continue
        elements = (last + 1) * saved.source.strides[0]
        if elements * saved.tensor.itemsize > _INT32:
            unit = "elements" if elements > _INT32 else "bytes"
            index = "block" if saved.axis == "blocks" else "row"
            found.append(
                f"In {name}, {index} {last} at a stride of {saved.source.strides[0]} reaches past "
                f"2^31 {unit}, where a 32-bit offset wraps."
            )
    return found


def _last_index(snapshot: Snapshot, axis: str | None) -> int:
    """The furthest along axis 0 that the bad rows reach."""
    if axis == "rows":
        return max(snapshot.bad_rows, default=0)
    if axis != "blocks":
        return 0
    try:
        requests = list(paged_requests(snapshot, torch.tensor(snapshot.bad_rows)))
    except UnavailableError:
        return 0
    kept = (zip(request.blocks, request.places, strict=True) for request in requests)
    return max((block for pages in kept for block, place in pages if place is not None), default=0)
