"""Works out what a script holds a kernel's results against: the reference's, and their tolerance.

The reference runs here, when the script is written. The script gets only numbers.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nanprobe import reference
from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common import standalone
from nanprobe.operations.common.call import Call
from nanprobe.operations.common.reference import fitting
from nanprobe.reference import agreement
from nanprobe.replay.runners import JUDGED_ROWS

_BEST_TOKENS = 64
_INLINE_VALUES = 2048  # of each result, in a script that has no file of operands
# The directions that a vector is projected on. With 32, an error's size is known to an eighth.
_DIRECTIONS = range(32, 257)


@dataclass(frozen=True)
class Expected:
    """One of the kernel's results, as the reference has it."""

    rows: Tensor
    values: Tensor  # [rows, vectors, width]
    allowed: Tensor  # [rows, vectors]: how far a sound kernel's vector may lie from its own
    tolerance: float
    width: int  # of the kernel's last axis, without its padding
    tokens: Tensor | None = None  # of logits, those that are compared


def expected_results(
    snapshot: Snapshot, call: Call, watched: Tensor, names: list[str]
) -> dict[str, Expected]:
    """Compute the bad rows, and then a spread of the others. Raise if none can be compared."""
    # Every launch gives natural logarithms, whichever the recorded kernel wrote.
    snapshot = replace(snapshot, scalars=snapshot.scalars | {"lse_base": math.e})
    if (own := call.computed_rows) is not None:
        watched = watched[(watched >= own.start) & (watched < own.stop)]
    model = reference.reference_for(snapshot)
    found = reference.reach(snapshot, watched)
    is_bad = torch.isin(found.exact, snapshot.bad_row_numbers)
    others = found.exact[~is_bad].flip(0)
    rows = torch.cat([found.exact[is_bad], others[:: len(others) // JUDGED_ROWS + 1]])[:JUDGED_ROWS]
    if not len(rows):
        raise UnavailableError(found.why)
    ascending, places = rows.unique(return_inverse=True)
    stages = reference.evaluate(snapshot, ascending)
    results = {}
    with fitting():
        counts = torch.ones(len(rows), dtype=torch.bool)
        if model.near_ties and not model.rounding:
            counts = ~model.near_ties(snapshot, ascending)[places]
        for name in filter(stages.__contains__, names):
            values = stages[name][places]
            # A sound kernel cannot give a value that its dtype does not hold.
            fits = values.to(snapshot.tensors[name].tensor.dtype).isfinite()
            if (kept := counts & fits.reshape(len(rows), -1).all(1)).any():
                results[name] = _expected(snapshot, call, name, rows[kept], values[kept])
    if not results:
        raise UnavailableError("each row is non-finite, or has a near-tie in its choice of experts")
    return results


def _expected(snapshot: Snapshot, call: Call, name: str, rows: Tensor, values: Tensor) -> Expected:
    model, tokens = reference.reference_for(snapshot), None
    width = values.shape[-1] if values.dim() > 1 else 1
    if call.is_unordered:
        values = values.sum(1)
    if model.masks_are_zero:
        tokens = values.where(values != 0, -torch.inf).topk(min(_BEST_TOKENS, width)).indices
        values = values.gather(1, tokens)
    sizes = agreement.sizes_of(snapshot, name, values.double())
    values = values.reshape(*sizes.shape, -1)
    tolerance = agreement.TOLERANCES[agreement.format_of(snapshot, name)]
    allowed = (tolerance * sizes * values.shape[2] ** 0.5).float()
    if model.rounding and name == "output":
        ascending, places = rows.unique(return_inverse=True)
        allowed = allowed.maximum(model.rounding(snapshot, ascending)[places])
    return Expected(rows, values, allowed, tolerance, width, tokens)


def condensed(whole: Expected) -> Expected:
    """Shrink a result until it fits a script's text: fewer rows, and projections of each vector."""
    _, vectors, width = whole.values.shape
    least = width if whole.tokens is not None else min(width, _DIRECTIONS.start)
    kept = slice(max(1, _INLINE_VALUES // (vectors * least)))
    values = whole.values[kept]
    room = max(_INLINE_VALUES // (len(values) * vectors), least)
    if room < width:
        values = standalone.projected(values, min(room, _DIRECTIONS[-1]))
    if whole.tolerance >= agreement.TOLERANCES["bf16"]:
        values = values.bfloat16()
    tokens = None if whole.tokens is None else whole.tokens[kept]
    allowed = whole.allowed[kept]
    return Expected(whole.rows[kept], values, allowed, whole.tolerance, whole.width, tokens)
