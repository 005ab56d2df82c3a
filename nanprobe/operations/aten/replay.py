"""Runs an ATen operation again as it was called: on a GPU if there is one, and else on the CPU."""

from dataclasses import replace

import torch

from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.aten import ATEN, table
from nanprobe.operations.common.call import Call, Kernel, as_json
from nanprobe.operations.common.replay import CONTIGUOUS, WIDER_DTYPE, Replay
from nanprobe.operations.spec import Release


def find_any_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_nan_or_inf(values: torch.Tensor) -> torch.Tensor:
    return ~values.double().isfinite().reshape(len(values), -1).all(1)


def has_nan_or_plus_inf(values: torch.Tensor) -> torch.Tensor:
    """Flag the bad rows, where -Inf may be a mask."""
    return ~(values.double() < torch.inf).reshape(len(values), -1).all(1)


def _prepare(snapshot: Snapshot, _: Release) -> Call:
    is_bad = has_nan_or_plus_inf if snapshot.operand("output").masked else has_nan_or_inf
    checked = table.checked_call(snapshot)
    call = Call(table.run_aten, {}, is_bad=is_bad, title=f"torch.ops.aten.{checked['op']}")
    call.add("call", as_json(checked))
    call.add_saved(snapshot, *table.operands(snapshot))
    return call


def _widen(snapshot: Snapshot, _: Record) -> Snapshot | None:
    if (wide := table.wider(snapshot.working_dtype)) == snapshot.working_dtype:
        return None
    tensors = {
        name: replace(each, tensor=each.tensor.to(table.widened(each.tensor.dtype, wide)))
        for name, each in snapshot.tensors.items()
    }
    arguments = table.with_dtype(dict(snapshot.scalar("arguments")), wide)
    return replace(snapshot, tensors=tensors, scalars=snapshot.scalars | {"arguments": arguments})


_TORCH = Kernel("ATEN", _prepare, recorded_as=".*", packages=(), find_device=find_any_device)
REPLAYS = {ATEN: Replay([_TORCH], what_ifs=(replace(WIDER_DTYPE, edit=_widen), CONTIGUOUS))}
