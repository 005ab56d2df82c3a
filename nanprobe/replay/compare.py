"""Holds the reference against the recorded output."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from nanprobe import reference
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS
from nanprobe.reference.base import Stages, operand, take

_ROWS = 1024  # at a time


@dataclass
class Comparison:
    verdict: str  # finite, non_finite or unavailable
    reason: str | None = None  # why it is unavailable
    rows: int = 0
    bad_rows: int = 0  # of those, the ones recorded as non-finite
    first_bad_stage: str | None = None
    beyond_range: str | None = None  # the first stage that the kernel's dtype cannot hold
    # Root-mean-square, over the values that are finite on both sides.
    relative_error: float | None = None


def compare(snapshot: Snapshot, progress: Callable[[int, int], None]) -> Comparison:
    """The bad rows give the verdict. The others show that the reference models the kernel."""
    try:
        return _compare(snapshot, progress)
    except reference.UnavailableError as error:
        return Comparison("unavailable", str(error))


def _compare(snapshot: Snapshot, progress: Callable[[int, int], None]) -> Comparison:
    reference.require(snapshot.operation)
    output = operand(snapshot, "output")
    bad = snapshot.held_bad_rows().unique()
    live = output.row_numbers()
    live = live[live < snapshot.live_rows]
    if not len(bad) or output.tensor.dtype not in FLOATS:
        raise reference.UnavailableError("the snapshot holds no bad row of a float output")
    others = live[~torch.isin(live, bad)]
    result = Comparison("finite", bad_rows=len(bad))
    error = scale = 0.0
    for group in (bad, others):
        for rows in group.split(_ROWS) if len(group) else ():
            stages = reference.evaluate(snapshot, rows)
            if group is bad:
                _judge(result, stages, torch.finfo(output.tensor.dtype).max)
            expected = stages["output"].double()
            # A kernel may pad its last axis.
            recorded = take(output, rows).double()[..., : expected.shape[-1]]
            if recorded.shape != expected.shape:
                raise reference.UnavailableError("the recorded output does not fit the operands")
            both = expected.isfinite() & recorded.isfinite()
            error += float((recorded - expected).where(both, 0).square().sum())
            scale += float(expected.where(both, 0).square().sum())
            result.rows += len(rows)
            progress(result.rows, len(bad) + len(others))
    if scale and math.isfinite(error / scale):
        result.relative_error = math.sqrt(error / scale)
    return result


def _judge(result: Comparison, stages: Stages, limit: float) -> None:
    for name, values in stages.items():
        if not values.isfinite().all():
            result.first_bad_stage = result.first_bad_stage or name
        elif values.numel() and values.abs().max() > limit:
            result.beyond_range = result.beyond_range or name
    if not stages["output"].isfinite().all():
        result.verdict = "non_finite"
