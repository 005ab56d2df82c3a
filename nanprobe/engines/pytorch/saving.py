"""Copies a module's call to the host, as a snapshot."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nanprobe.engines.pytorch import values
from nanprobe.incident import Role, SnapshotState
from nanprobe.incident.record import SnapshotStatus
from nanprobe.incident.snapshot import Saved, Snapshot, Source
from nanprobe.numerics.formats import DTYPES

_MOST_AXES = 8  # of a tensor in a snapshot file
Operands = Mapping[str, tuple[Role, Tensor]]


def bad_rows(tensor: Tensor) -> list[int]:
    flags = torch.atleast_1d(values.damage(tensor))
    rows: list[int] = flags.reshape(len(flags), -1).any(1).nonzero()[:, 0].tolist()
    return rows


def save(
    operation: str, operands: Operands, scalars: dict[str, Any], bad: Tensor, room: int
) -> tuple[Snapshot, SnapshotStatus]:
    """Keep what fits in `room` bytes. The rows are those of `bad`, the tensor that shows it.

    If not all fits, the operands that have those rows keep only the first bad one.
    """
    rows, count = bad_rows(bad), len(torch.atleast_1d(bad))
    is_cut = sum(tensor.nbytes for _, tensor in operands.values()) > room
    tensors: dict[str, Saved] = {}
    notes, omitted = [], []
    for name, (role, given) in operands.items():
        whole = torch.atleast_1d(given.detach())
        has_rows = role is not Role.WEIGHT and len(whole) == count
        first_row = rows[0] if is_cut and has_rows and rows and count > 1 else None
        kept = whole if first_row is None else whole[first_row : first_row + 1]
        if kept.nbytes > room or kept.dim() > _MOST_AXES or kept.dtype not in DTYPES:
            why = "it exceeds arena_size" if kept.nbytes > room else "a file cannot hold its kind"
            notes.append(f"{name} is left out: {why}.")
            omitted.append(name)
            continue
        if first_row is not None:
            notes.append(f"Of {name}, only row {first_row} fits in arena_size.")
        room -= kept.nbytes
        source = Source([*whole.shape], [*whole.stride()], int(whole.storage_offset()))
        # A call that ran in place has one tensor for two operands, and the snapshot must show it.
        twin = next((key for key in tensors if _is_same(operands[key][1], given)), None)
        copy = tensors[twin].tensor if twin else kept.to("cpu", copy=True)
        tensors[name] = Saved(
            copy, role, "rows" if has_rows else None, first_row or 0, None, source
        )
    snapshot = Snapshot(operation, tensors, scalars, count, rows, omitted=omitted)
    return snapshot, SnapshotStatus(
        SnapshotState.PARTIAL if notes else SnapshotState.COMPLETE, notes
    )


def _is_same(one: Tensor, other: Tensor) -> bool:
    layouts = [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in (one, other)]
    return layouts[0] == layouts[1]
