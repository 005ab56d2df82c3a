"""What every reference shares: its signature, and checked access to a snapshot."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS, as_integers

# The intermediates in order, then the results. The last is "output". Any non-finite value is a
# fault. One that the real kernel does not round to its working dtype is given as a `marker`.
Stages = dict[str, torch.Tensor]
Reference = Callable[[Snapshot, torch.Tensor, torch.dtype], Stages]

_MOST_ELEMENTS = 1 << 28


class UnavailableError(Exception):
    """The reference cannot run. The message completes "... because"."""


@dataclass(frozen=True)
class Reach:
    """How much of what was asked for a reference can do."""

    rows: torch.Tensor  # those that it can compute
    exact: torch.Tensor  # of those, the ones whose values should match the kernel's
    why: str | None = None  # either falls short. It completes "... because"


@contextlib.contextmanager
def fitting(what: str = "operands") -> Iterator[None]:
    """A snapshot's shapes and scalars may be anything, and torch finds out first."""
    try:
        yield
    except (RuntimeError, LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise UnavailableError(f"the {what} do not fit together ({error})") from error


def require_room(*sizes: int) -> None:
    """Small operands can ask for a result of any size."""
    if math.prod(sizes) > _MOST_ELEMENTS:
        raise UnavailableError(f"an intermediate of shape {list(sizes)} would be too large")


def marker(values: torch.Tensor) -> torch.Tensor:
    """Over the last axis: 0 if the values are finite, whatever their size, and otherwise NaN."""
    return (values * 0).sum(-1)


def operand(snapshot: Snapshot, name: str) -> Saved:
    if name not in snapshot.tensors:
        raise UnavailableError(f"the snapshot does not hold {name}")
    return snapshot.tensors[name]


def optional(snapshot: Snapshot, name: str) -> torch.Tensor | None:
    """A weight that the call may not have had. One that it had, and is not here, is an error."""
    if name in snapshot.tensors or {name, "the weights"} & set(snapshot.omitted):
        return operand(snapshot, name).tensor
    return None


def scalar(snapshot: Snapshot, name: str) -> Any:
    if name not in snapshot.scalars:
        raise UnavailableError(f"the snapshot does not hold {name}")
    return snapshot.scalars[name]


def working_dtype(snapshot: Snapshot) -> torch.dtype:
    dtypes = (saved.tensor.dtype for saved in snapshot.with_role("output").values())
    return next((dtype for dtype in dtypes if dtype in FLOATS), torch.float32)


def take(saved: Saved, rows: torch.Tensor) -> torch.Tensor:
    """Rows by their number in the call."""
    if len(saved.held(rows)) < len(rows):
        raise UnavailableError("the snapshot does not hold all the rows that it needs")
    return as_integers(saved.tensor)[rows - saved.first_row].view(saved.tensor.dtype)


def rows_of(snapshot: Snapshot, name: str, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return take(operand(snapshot, name), rows).to(dtype)


def input_rows(
    snapshot: Snapshot, name: str, rows: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    if name in snapshot.tensors and snapshot.is_overwritten(name):
        raise UnavailableError(f"the call ran in place, and overwrote its {name}")
    if operand(snapshot, name).tensor.element_size() == 1:
        raise UnavailableError(f"{name} was quantised before the call, and its scale was not kept")
    return rows_of(snapshot, name, rows, dtype)
