"""Runs an operation's reference on the CPU, and lays its results beside what the kernel wrote."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS
from nanprobe.operations import operation_of
from nanprobe.operations.common.reference import Reach, Reference, Stages, fitting


class Pair(NamedTuple):
    """One result from both sides, in float64. Both are 0 wherever either is not finite."""

    name: str
    expected: Tensor
    recorded: Tensor
    has_values: Tensor  # for each row, whether anything is left to compare


def reference_for(snapshot: Snapshot) -> Reference:
    operation = operation_of(snapshot)
    if operation.reference is None:
        raise UnavailableError(operation.why_no_reference)
    return operation.reference


def evaluate(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype = torch.float32) -> Stages:
    """Compute the given rows, which must be in ascending order and within `reach`."""
    reference = reference_for(snapshot)
    with fitting(), torch.inference_mode():
        return reference.evaluate(snapshot, rows, dtype)


def reach(snapshot: Snapshot, rows: Tensor) -> Reach:
    """Find which of these rows can be computed, in ascending order. Raise if none can."""
    reference = reference_for(snapshot)
    if not (outputs := snapshot.outputs):
        raise UnavailableError("the snapshot does not hold the output")
    output = outputs.get("output") or next(iter(outputs.values()))
    is_quantized = output.tensor.dtype not in FLOATS or output.tensor.element_size() == 1
    if is_quantized and not reference.knows_quantized_output:
        raise UnavailableError("the kernel quantised its output, with a scale that was not kept")
    held = output.held(rows.unique())
    if not len(held := held[held < snapshot.live_rows]):
        raise UnavailableError("the snapshot holds none of the rows")
    with fitting(), torch.inference_mode():
        found = reference.reach(snapshot, held)
        if not len(found.rows):
            raise UnavailableError(found.why or "no request owns the rows")
        if others := snapshot.scalars.get("unmodelled"):
            return Reach(found.rows, held[:0], f"it has no model of {others[0]}")
    if len(found.exact) < len(held):
        return found
    return Reach(held, held, "the snapshot keeps only some rows")


def are_finite(snapshot: Snapshot, stages: Stages) -> bool:
    """Say whether the results are finite. A quantiser may have erased an earlier stage's Inf."""
    return all(stages[name].isfinite().all() for name in _results(snapshot, stages))


def first_bad(stages: Stages) -> str | None:
    return next((name for name, values in stages.items() if not values.isfinite().all()), None)


def first_beyond_range(snapshot: Snapshot, stages: Stages) -> tuple[str, float] | None:
    """Find the first finite stage that the kernel's dtype cannot hold. Give its name and peak."""
    limit = torch.finfo(snapshot.working_dtype).max
    for name, values in stages.items():
        if values.numel() and not operation_of(snapshot).operand(name).is_lse:
            peak = float(values.abs().max())
            if limit < peak < torch.inf:
                return name, peak
    return None


def pairs(snapshot: Snapshot, stages: Stages, rows: Tensor) -> Iterator[Pair]:
    """Yield each result that both the reference and the snapshot have for these rows."""
    reference = reference_for(snapshot)
    for name in filter(snapshot.tensors.__contains__, _results(snapshot, stages)):
        expected = stages[name].double()
        recorded = reference.decode(snapshot, snapshot.tensors[name].take(rows))
        recorded = recorded[..., : expected.shape[-1]]  # a kernel may pad its last axis
        if recorded.shape != expected.shape:
            raise UnavailableError(f"the recorded {name} does not fit the operands")
        both = expected.isfinite() & recorded.isfinite()
        if reference.masks_are_zero:  # rounding decides which side of top-p a token falls on
            both &= expected != 0
        has_values = both.reshape(len(rows), -1).any(1)
        yield Pair(name, expected.where(both, 0), recorded.where(both, 0), has_values)


def _results(snapshot: Snapshot, stages: Stages) -> list[str]:
    operands = operation_of(snapshot).operands
    return [each.name for each in operands if each.role is Role.OUTPUT and each.name in stages]
