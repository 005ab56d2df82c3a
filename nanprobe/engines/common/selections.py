"""Chooses the part of a large weight that a snapshot keeps: some experts, or some of the head."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import non_finite
from nanprobe.operations.common.diagnosis import describe
from nanprobe.operations.moe import routing
from nanprobe.text import numbered
from nanprobe.tracer.writer.snapshots import WEIGHT_BUDGET, Selection

_HEAD_ROWS = 64  # the whole head may exceed the arena


def head_rows(head: Any, packed: Mapping[str, Tensor] | None, snapshot: Snapshot) -> Selection:
    """Choose the head's rows to save: from the first bad logit, or around the largest one.

    `packed` has the parameters of a head that is quantised.
    """
    selection, rows = Selection({}), snapshot.held_bad_rows()
    if "output" not in snapshot.tensors or not len(rows):
        return selection
    logits = snapshot.tensors["output"].take(rows[:1])[0]
    bad = non_finite(logits, allow_mask=True)
    start, stop = head.shard_indices.org_vocab_start_index, head.shard_indices.org_vocab_end_index
    own = logits[start:stop]
    if packed is not None:
        # No reference reads a packed head, so only the search for a bad scale needs it.
        selection.update(packed if bad.any() else {})
    elif bad[start:stop].any():
        first = int(bad[start:stop].nonzero()[0])
        selection.add(_slice_head(head, start, first, len(own)), needed=True)
    elif bad.any():
        selection.missing.append("another rank's part of lm_head")
    elif len(own):
        first = max(0, min(int(own.argmax()), len(own) - _HEAD_ROWS))
        selection.add(_slice_head(head, start, first, len(own)), needed=False)
    return selection


def _slice_head(head: Any, start: int, first: int, count: int) -> dict[str, Tensor]:
    """Slice those rows of the head. Its rows from `count` on are padding."""
    whole = {name: getattr(head, name, None) for name in ("weight", "bias")}
    kept = slice(first, min(first + _HEAD_ROWS, count))
    return {
        f"lm_head.{name}[{start + first}:]": tensor[kept]
        for name, tensor in whole.items()
        if tensor is not None
    }


def add_experts(selection: Selection, by_expert: dict[str, Tensor], snapshot: Snapshot) -> None:
    """Add the bad rows' experts from tensors that have one on each index, or say why not."""
    try:
        _add_experts(selection, by_expert, snapshot)
    except UnavailableError as error:
        selection.notes.append(f"The experts' weights are left out, because {error}.")
        if is_suspect(snapshot, "output"):
            selection.missing.append("the experts' weights")


def _add_experts(selection: Selection, by_expert: dict[str, Tensor], snapshot: Snapshot) -> None:
    """Add the experts of one bad row after another, while they fit. One row decides the cause."""
    by_row, places = routing.experts_of_bad_rows(snapshot), routing.local_places(snapshot)
    if not by_row:
        raise UnavailableError("the rows' routing was not kept")
    room = snapshot.scalars[WEIGHT_BUDGET] - sum(each.nbytes for each in selection.values())
    size = sum(tensor[0].nbytes for tensor in by_expert.values())
    rows: list[int] = []
    chosen: set[int] = set()
    for row, used in by_row.items():
        more = chosen | (places.keys() & used)
        if rows and more != chosen and len(more) * size > room:
            break
        rows.append(row)
        chosen = more
    weights = {
        f"experts.{expert}.{name}": tensor[places[expert]]
        for expert in sorted(chosen)
        for name, tensor in by_expert.items()
    }
    selection.add(weights, needed=is_suspect(snapshot, "output"))
    if len(rows) < len(snapshot.bad_rows) and len(chosen) < len(places):
        selection.notes.append(
            f"Of {len(snapshot.bad_rows):,} rows, only the experts of {numbered('row', rows)} "
            "were kept and examined."
        )


def is_suspect(snapshot: Snapshot, output: str) -> bool:
    """Whether this output is bad. If it is finite, the weights behind it are not the cause."""
    if output not in snapshot.tensors:
        return output in snapshot.omitted
    return describe(snapshot, output, snapshot.bad_row_numbers) is not None
