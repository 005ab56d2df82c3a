"""Tells whether rows that the bad ones should never have met were mixed into them.

Padding is nearly always dirty, so its state alone proves nothing. The one way in which an MoE or
a GEMM mixes rows is an activation scale taken over the whole batch, and that spoils every row.
"""

import torch

from nanprobe.diagnosis import experts
from nanprobe.diagnosis.damage import describe, numbered, pieces
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import non_finite
from nanprobe.reference import routing
from nanprobe.reference.base import UnavailableError

_SHARED = "This op takes one activation scale over the whole batch"


def bad_batch_mates(snapshot: Snapshot) -> list[str]:
    """Bad input in other live rows, at an op that is known to share a scale with them."""
    if snapshot.scalars.get("activation_scale") != "batch":
        return []
    return [f"{_SHARED}, and {found}" for found in _bad_inputs(snapshot, padding=False)]


def leak(snapshot: Snapshot) -> list[str]:
    """Why padding is suspected, if it is."""
    scale = snapshot.scalars.get("activation_scale")
    # A scale from the checkpoint should mix nothing, so there it takes two rows to show it.
    fewest_rows = {"batch": 1, "static": 2}.get(str(scale))
    if fewest_rows is None or len(snapshot.bad_rows) < fewest_rows:
        return []
    dirty = _bad_inputs(snapshot, padding=True)
    if not dirty or _bad_inputs(snapshot, padding=False) or experts.broken_routing(snapshot):
        return []
    if not (_spares_no_row(snapshot) and _spares_no_value(snapshot)):
        return []
    how = _SHARED if scale == "batch" else "This op quantises its input and may share a scale"
    return [
        *(f"The live inputs are finite, but in the padding {found}" for found in dirty),
        f"{how}, and every live row that it computed went bad.",
        "A leak from the padding is suspected, until a replay with zeroed padding cures it.",
    ]


def count(snapshot: Snapshot) -> list[str]:
    """So that whoever opens the snapshot does not take dirty padding for the fault."""
    dirty: set[int] = set()
    for saved in snapshot.tensors.values():
        if saved.axis == "rows" and saved.role in ("input", "output"):
            rows = saved.row_numbers()
            for numbers, values in pieces(saved, rows[rows >= snapshot.live_rows]):
                bad = non_finite(values, allow_mask=saved.masked).reshape(len(values), -1)
                dirty.update(numbers[bad.any(1)].tolist())
    if not dirty:
        return []
    return [f"Padding is non-finite too, as it often is: {numbered('row', dirty)}."]


def _bad_inputs(snapshot: Snapshot, *, padding: bool) -> list[str]:
    found = []
    for name, saved in snapshot.with_role("input").items():
        if snapshot.is_overwritten(name):
            continue
        rows = saved.row_numbers()
        found.append(describe(snapshot, name, rows[(rows >= snapshot.live_rows) == padding]))
    return [sentence for sentence in found if sentence]


def _spares_no_value(snapshot: Snapshot) -> bool:
    """A bad scale turns a whole row to NaN. An overflow leaves Inf, and finite values beside it."""
    rows = torch.tensor(snapshot.bad_rows, dtype=torch.int64)
    for saved in snapshot.with_role("output").values():
        parts = [(part.isnan().any(), part.nan_to_num(0).any()) for _, part in pieces(saved, rows)]
        if parts and all(has_nan and not has_more for has_nan, has_more in parts):
            return True
    return False


def _spares_no_row(snapshot: Snapshot) -> bool:
    """Under expert parallelism, a row with no expert on this rank is not computed here."""
    bad = set(snapshot.bad_rows)
    if len(bad) >= snapshot.live_rows:
        return True
    if not snapshot.scalars.get("expert_parallel") or snapshot.scalars.get("combines_ranks"):
        return False
    candidates = range(min(snapshot.live_rows, len(bad) + routing.EXAMINED_ROWS))
    try:
        here = routing.local_places(snapshot).keys()
        spared = routing.experts_of(snapshot, [row for row in candidates if row not in bad])
    except UnavailableError:
        return False
    return bool(spared) and all(here.isdisjoint(chosen) for chosen in spared.values())
