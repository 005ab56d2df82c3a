"""What every reference shares: its signature, and checked access to a snapshot."""

from collections.abc import Callable
from typing import Any

import torch

from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import as_integers

# In order, each value that the real kernel rounds to its working dtype. The last is "output".
Stages = dict[str, torch.Tensor]
Reference = Callable[[Snapshot, torch.Tensor, torch.dtype], Stages]


class UnavailableError(Exception):
    """The reference cannot run. The message completes "... because"."""


def operand(snapshot: Snapshot, name: str) -> Saved:
    if name not in snapshot.tensors:
        raise UnavailableError(f"the snapshot does not hold {name}")
    return snapshot.tensors[name]


def scalar(snapshot: Snapshot, name: str) -> Any:
    if name not in snapshot.scalars:
        raise UnavailableError(f"the snapshot does not hold {name}")
    return snapshot.scalars[name]


def take(saved: Saved, rows: torch.Tensor) -> torch.Tensor:
    """Rows by their number in the call."""
    if len(saved.held(rows)) < len(rows):
        raise UnavailableError("the snapshot does not hold all the rows that it needs")
    return as_integers(saved.tensor)[rows - saved.first_row].view(saved.tensor.dtype)


def rows_of(snapshot: Snapshot, name: str, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return take(operand(snapshot, name), rows).to(dtype)
