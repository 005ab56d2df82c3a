"""Tells a value that outgrew its dtype from a kernel's mistake."""

from dataclasses import dataclass

import torch

from nanprobe import reference
from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS, dtype_name
from nanprobe.operations import kind_named
from nanprobe.operations.common.diagnosis import pieces
from nanprobe.operations.common.reference import Stages
from nanprobe.text import magnitude

_ROWS = 8  # the reference runs inside the worker, so it gets only a few
_OFFERED = 64  # of which those few are the first that it can compute
_NEAR = 8  # a peak within this factor of the limit is pressing against it
_SHOWN = 4
_FAST = 2  # a factor for each layer
_FP16_MAX = 65504


@dataclass(frozen=True)
class Peak:
    """The largest magnitude in one site's output."""

    site: str
    kind: str
    layer: int | None
    value: float
    limit: float  # of its dtype


def examine(snapshot: Snapshot) -> tuple[bool, list[str]]:
    """Decide whether a fault with finite operands is an overflow, and give the evidence."""
    rows = snapshot.held_bad_rows()
    outputs = [each for each in snapshot.outputs.values() if each.tensor.dtype in FLOATS]
    if not outputs or not len(rows):
        return False, []
    dtype = outputs[0].tensor.dtype
    limit = torch.finfo(dtype).max
    ceiling = f"the {dtype_name(dtype)} limit of {limit:.5g}"
    try:
        some = reference.reach(snapshot, rows[:_OFFERED]).rows[:_ROWS]
        stages = reference.evaluate(snapshot, some)
        if not reference.are_finite(snapshot, stages):  # bfloat16 shares float32's range
            stages = reference.evaluate(snapshot, some, torch.float64)
    except UnavailableError:
        return _from_magnitudes(snapshot, outputs, rows, limit, ceiling)
    is_overflow, sentence = _from_reference(snapshot, stages, ceiling)
    return is_overflow, [
        f"{sentence} The reference is the same call in plain PyTorch, in a wide dtype."
    ]


def _from_reference(snapshot: Snapshot, stages: Stages, ceiling: str) -> tuple[bool, str]:
    if found := reference.first_beyond_range(snapshot, stages):
        return (
            True,
            f"In the reference, {found[0]} reaches {magnitude(found[1])}, beyond {ceiling}.",
        )
    if reference.are_finite(snapshot, stages):
        return False, "The reference gives finite values, within range, for the first bad rows."
    stage = reference.first_bad(stages)
    return False, (
        f"The reference is non-finite too, from {stage} on: the formula has no value for these "
        "operands."
    )


def _from_magnitudes(
    snapshot: Snapshot, outputs: list[Saved], rows: torch.Tensor, limit: float, ceiling: str
) -> tuple[bool, list[str]]:
    """Decide without a reference. An overflow has neighbours near the limit; a stray Inf has
    none."""
    guess = "The overflow is inferred from that, since nanprobe cannot compute this call again."
    # The first value to go bad shows it best. After it, Inf turns to NaN and spreads.
    inner = snapshot.with_role(Role.INNER).values()
    alike = ([each] for each in inner if each.tensor.dtype == outputs[0].tensor.dtype)
    surveys = (_survey(tensors, rows) for tensors in (*alike, outputs))
    peak, has_inf, has_nan = next((each for each in surveys if any(each[1:])), (0.0, False, False))
    input_peak = _survey(list(snapshot.with_role(Role.INPUT).values()), rows)[0]
    if max(peak, input_peak) * _NEAR >= limit and (has_inf or input_peak * _NEAR >= limit):
        reach = max(peak, input_peak)
        return True, [f"Finite values in those rows reach {reach:.5g}, near {ceiling}. {guess}"]
    if has_inf and not has_nan and peak == 0 and limit < 1e5 and input_peak**2 * _NEAR >= limit:
        return True, [f"Inputs of up to {input_peak:.5g} gave only Inf, past {ceiling}. {guess}"]
    if limit < 1e5:
        unsure = "nanprobe cannot compute it again to tell."
        return False, [f"A value inside the call may have passed {ceiling}. {unsure}"]
    return False, []


def _survey(tensors: list[Saved], rows: torch.Tensor) -> tuple[float, bool, bool]:
    """Find the largest finite magnitude, and whether there is any Inf and any NaN."""
    peak, has_inf, has_nan = 0.0, False, False
    for saved in tensors:
        for _, raw in pieces(saved, rows):
            values = raw if raw.dtype == torch.float64 else raw.float()
            has_inf |= bool(values.isinf().any())
            has_nan |= bool(values.isnan().any())
            peak = max(peak, float(values.nan_to_num(0, 0, 0).abs().max()))
    return peak, has_inf, has_nan


def lead_up(peaks: list[Peak]) -> list[str]:
    """Give a sentence on the peak magnitudes of the sites that ran just before the fault."""
    shown = ", ".join(f"{magnitude(each.value)} at {each.site}" for each in peaks[-_SHOWN:])
    return [f"The largest magnitude in each output just before it: {shown}."] if shown else []


def passed_limit(peaks: list[Peak]) -> str | None:
    """Infer an overflow of the residual stream, between two sites, from the peaks before it."""
    # FP8 outputs are left out, because they are scaled to fill their range.
    added = [
        each
        for each in peaks
        if kind_named(each.kind).feeds_residual and each.value > 0 and each.limit >= _FP16_MAX
    ]
    if not added:
        return None
    last, top = added[-1], max(each.value for each in added)
    factor = last.value / added[-2].value if len(added) > 1 else 1
    if factor >= _FAST and last.value * factor > last.limit:
        seen = f"Outputs grew {factor:.2g}-fold to {last.value:.5g}, and once more would pass"
    elif top * 2 > last.limit:
        seen = f"Outputs reached {top:.5g}, over half of"
    else:
        return None
    return f"{seen} the dtype's limit of {last.limit:.5g}. The overflow is inferred from that."
