"""`nanprobe.open_incident`: an incident's record and operands, for a notebook or a test."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from nanprobe.api.records import earliest_origin
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.operations.summary import summarize


@dataclass(frozen=True)
class Operand:
    """Where a saved tensor lay on the device. `shape` and `strides` are of the whole tensor."""

    role: str  # output, input, cache, weight, index or inner
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    first_row: int  # the row at which the saved part starts
    head: int | None  # set if this is the only index of axis 1 that was saved


@dataclass(frozen=True)
class Incident:
    """An incident. Without a snapshot, `operation` is None and the fields after it are empty."""

    id: str
    summary: str
    cause: str
    record: Mapping[str, Any] = field(repr=False)  # incident.json
    operation: str | None
    tensors: Mapping[str, torch.Tensor] = field(repr=False)  # on the CPU, with their strides
    operands: Mapping[str, Operand] = field(repr=False)
    scalars: Mapping[str, Any] = field(repr=False)
    bad_rows: tuple[int, ...] = field(repr=False)
    live_rows: int = field(repr=False)  # the rest are padding


def open_incident(path: str | os.PathLike[str]) -> Incident:
    """Read an incident's folder, a snapshot file, a bundle, or a folder's earliest origin.

    Raises `NanprobeError` if there is no readable incident there.
    """
    origin = earliest_origin(path)
    record, file = origin.record, origin.snapshot_path
    snapshot = read_snapshot(file) if file else Snapshot("", {})
    return Incident(
        id=record.id,
        summary=summarize(record),
        cause=record.cause,
        record=asdict(record),
        operation=snapshot.operation or None,
        tensors={name: saved.tensor for name, saved in snapshot.tensors.items()},
        operands={name: _operand(saved) for name, saved in snapshot.tensors.items()},
        scalars=snapshot.scalars,
        bad_rows=tuple(snapshot.bad_rows),
        live_rows=snapshot.live_rows,
    )


def _operand(saved: Saved) -> Operand:
    source, tensor = saved.source, saved.tensor
    shape, strides = (source.shape, source.strides) if source else (tensor.shape, tensor.stride())
    return Operand(saved.role, tuple(shape), tuple(strides), saved.first_row, saved.head)
