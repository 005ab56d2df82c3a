"""Tells whether padding rows, or another request's rows, were mixed into the bad ones.

Padding is nearly always dirty, so its state alone proves nothing. The one way in which an MoE or
a GEMM mixes rows is an activation scale taken over the whole batch, and that spoils every row.
"""

from nanprobe.incident import Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import non_finite
from nanprobe.operations.common.diagnosis import Diagnosis, describe, pieces
from nanprobe.text import numbered

_SHARED = "This op takes one activation scale over the whole batch"


def bad_batch_mates(snapshot: Snapshot) -> list[str]:
    """Report bad input in other live rows, if the op shares one scale between all rows."""
    if snapshot.scalars.get("activation_scale") != "batch":
        return []
    return [f"{_SHARED}, and {found}" for found in _bad_inputs(snapshot, padding=False)]


def leak(snapshot: Snapshot, hooks: Diagnosis) -> list[str]:
    """Give the evidence that padding leaked into live rows, if there is any."""
    scale = snapshot.scalars.get("activation_scale")
    # A scale from the checkpoint should mix nothing, so there it takes two rows to show it.
    fewest_rows = {"batch": 1, "static": 2}.get(str(scale))
    if fewest_rows is None or len(snapshot.bad_rows) < fewest_rows:
        return []
    dirty = _bad_inputs(snapshot, padding=True)
    if not dirty or _bad_inputs(snapshot, padding=False) or hooks.inner_faults(snapshot):
        return []
    is_all = len(set(snapshot.bad_rows)) >= snapshot.live_rows or hooks.skipped_good_rows(snapshot)
    if not (is_all and _spares_no_value(snapshot)):
        return []
    how = _SHARED if scale == "batch" else "This op quantises its input and may share a scale"
    return [
        *(f"The live inputs are finite, but in the padding {found}" for found in dirty),
        f"{how}, and every live row that it computed went bad.",
        "A leak from the padding is suspected, until a replay with zeroed padding cures it.",
    ]


def count(snapshot: Snapshot) -> list[str]:
    """Report non-finite padding, so that a reader does not take it for the fault."""
    dirty: set[int] = set()
    for saved in snapshot.tensors.values():
        if saved.axis == "rows" and saved.role in (Role.INPUT, Role.OUTPUT):
            rows = saved.row_numbers()
            for numbers, values in pieces(saved, rows[rows >= snapshot.live_rows]):
                bad = non_finite(values, allow_mask=saved.masked).reshape(len(values), -1)
                dirty.update(numbers[bad.any(1)].tolist())
    if not dirty:
        return []
    return [
        f"The batch's padding, which belongs to no request, is non-finite too, as it often is: "
        f"{numbered('row', dirty)}."
    ]


def _bad_inputs(snapshot: Snapshot, *, padding: bool) -> list[str]:
    found = []
    for name, saved in snapshot.with_role(Role.INPUT).items():
        if snapshot.is_overwritten(name):
            continue
        rows = saved.row_numbers()
        found.append(describe(snapshot, name, rows[(rows >= snapshot.live_rows) == padding]))
    return [sentence for sentence in found if sentence]


def _spares_no_value(snapshot: Snapshot) -> bool:
    """Whether the bad rows are all NaN, as after a bad scale. An overflow spares some values."""
    rows = snapshot.bad_row_numbers
    for saved in snapshot.outputs.values():
        parts = [(part.isnan().any(), part.nan_to_num(0).any()) for _, part in pieces(saved, rows)]
        if parts and all(has_nan and not has_more for has_nan, has_more in parts):
            return True
    return False
