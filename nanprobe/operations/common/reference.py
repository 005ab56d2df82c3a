"""What the references of all operations share."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot

# The intermediate values in order, and then the results, of which "output" is the last. Any
# non-finite value in them is a fault. If the real kernel keeps an intermediate in a wider dtype,
# its size does not matter, so the stage holds only its `marker`.
Stages = dict[str, Tensor]

_MOST_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class Reach:
    """Which of the rows that were asked for a reference can compute."""

    rows: Tensor  # those that it can compute
    exact: Tensor  # of those, the ones whose values should match the kernel's
    why: str | None = None  # why the others are left out. It follows the word "because"


@dataclass(frozen=True)
class Reference:
    """A plain CPU version of an operation. It needs neither the engine nor a GPU."""

    # Computes the given rows, in the given dtype.
    evaluate: Callable[[Snapshot, Tensor, torch.dtype], Stages]
    # Says which of the given rows can be computed from what the snapshot kept.
    reach: Callable[[Snapshot, Tensor], Reach] = lambda _, rows: Reach(rows, rows)
    # Turns what the kernel stored into float64 values that line up with the reference's.
    decode: Callable[[Snapshot, Tensor], Tensor] = lambda _, stored: stored.double()
    # Flags the rows of `output` at which a sound kernel may decide otherwise than the reference.
    near_ties: Callable[[Snapshot, Tensor], Tensor] | None = None
    # Where `near_ties` judges the output by a bound: that, for each row's vectors.
    rounding: Callable[[Snapshot, Tensor], Tensor] | None = None
    masks_are_zero: bool = False  # it gives 0 where the kernel writes -Inf
    knows_quantized_output: bool = False


@contextlib.contextmanager
def fitting(what: str = "operands") -> Iterator[None]:
    """Turn torch's errors into `UnavailableError`, since a snapshot's shapes may be anything."""
    try:
        yield
    except (RuntimeError, LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise UnavailableError(f"the {what} do not fit together ({error})") from error


def require_room(*sizes: int) -> None:
    """Refuse an intermediate of this shape if it is huge. Small operands can ask for any size."""
    if math.prod(sizes) > _MOST_ELEMENTS:
        raise UnavailableError(f"an intermediate of shape {list(sizes)} would be too large")


def marker(values: Tensor) -> Tensor:
    """Reduce the last axis to 0 if its values are finite, whatever their size, and else to NaN."""
    return (values * 0).sum(-1)
