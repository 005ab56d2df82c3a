"""Tells a true value beyond the dtype's range from a kernel's mistake."""

import torch

from nanprobe import reference
from nanprobe.diagnosis.damage import pieces
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS, dtype_name
from nanprobe.reference import results

_ROWS = 8  # the reference runs inside the worker, so it gets only a few
_OFFERED = 64  # of which those few are the first that it can compute
_NEAR = 8  # a peak within this factor of the limit is pressing against it


def examine(snapshot: Snapshot) -> tuple[bool, list[str]]:
    """Whether the fault is an overflow, and why. The operands are known to be finite."""
    rows = snapshot.held_bad_rows()
    outputs = [
        each for each in snapshot.with_role("output").values() if each.tensor.dtype in FLOATS
    ]
    if not outputs or not len(rows):
        return False, []
    dtype = outputs[0].tensor.dtype
    limit = torch.finfo(dtype).max
    ceiling = f"the {dtype_name(dtype)} limit of {limit:.5g}"
    try:
        some = reference.reach(snapshot, rows[:_OFFERED]).rows[:_ROWS]
        stages = reference.evaluate(snapshot, some)
        if not results.are_finite(stages):  # bfloat16 shares float32's range
            stages = reference.evaluate(snapshot, some, torch.float64)
    except reference.UnavailableError:
        return _from_magnitudes(snapshot, outputs, rows, limit, ceiling)
    if found := results.first_beyond_range(snapshot, stages):
        return True, [f"In the reference, {found[0]} reaches {found[1]:.5g}, beyond {ceiling}."]
    if results.are_finite(stages):
        return False, ["The reference gives finite values, within range, for the first bad rows."]
    stage = results.first_bad(stages)
    return False, [
        f"The reference is non-finite too, from {stage} on: the formula has no value for these "
        "operands."
    ]


def _from_magnitudes(
    snapshot: Snapshot, outputs: list[Saved], rows: torch.Tensor, limit: float, ceiling: str
) -> tuple[bool, list[str]]:
    """Without a reference: an overflow has neighbours near the limit, and a stray Inf has none."""
    guess = "This rests on magnitudes, since no reference could run."
    # The first value to go bad shows it best. After it, Inf turns to NaN and spreads.
    inner = snapshot.with_role("inner").values()
    alike = ([each] for each in inner if each.tensor.dtype == outputs[0].tensor.dtype)
    surveys = (_survey(tensors, rows) for tensors in (*alike, outputs))
    peak, has_inf, has_nan = next((each for each in surveys if any(each[1:])), (0.0, False, False))
    input_peak = _survey(list(snapshot.with_role("input").values()), rows)[0]
    if max(peak, input_peak) * _NEAR >= limit and (has_inf or input_peak * _NEAR >= limit):
        reach = max(peak, input_peak)
        return True, [f"Finite values in those rows reach {reach:.5g}, near {ceiling}. {guess}"]
    if has_inf and not has_nan and peak == 0 and limit < 1e5 and input_peak**2 * _NEAR >= limit:
        return True, [f"Inputs of up to {input_peak:.5g} gave only Inf, past {ceiling}. {guess}"]
    if limit < 1e5:
        return False, [f"No reference could run, so a value inside it may have passed {ceiling}."]
    return False, []


def _survey(tensors: list[Saved], rows: torch.Tensor) -> tuple[float, bool, bool]:
    """The largest finite magnitude, and whether there is any Inf and any NaN."""
    peak, has_inf, has_nan = 0.0, False, False
    for saved in tensors:
        for _, raw in pieces(saved, rows):
            values = raw if raw.dtype == torch.float64 else raw.float()
            has_inf |= bool(values.isinf().any())
            has_nan |= bool(values.isnan().any())
            peak = max(peak, float(values.nan_to_num(0, 0, 0).abs().max()))
    return peak, has_inf, has_nan
