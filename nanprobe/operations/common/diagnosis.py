"""What the diagnoses of all operations share, such as saying where a tensor is non-finite."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from nanprobe.incident import Cause, Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS, magnitudes, non_finite
from nanprobe.operations import operation_of
from nanprobe.operations.spec import Columns
from nanprobe.text import numbered

_PIECE = 1 << 22  # elements at a time, to keep the worker's memory small
_INT32 = 1 << 31


@dataclass(frozen=True)
class Finding:
    cause: Cause
    evidence: list[str]
    blames_write: bool = False  # the site only read back what the cache write had just stored
    in_null_block: bool = False
    by_request: bool = False  # the request's own parameters spoiled its row
    from_other_rank: bool = False  # the bad input came out of a collective inside this site
    weights: list[str] = field(default_factory=list)  # the bad ones
    weights_are_upstream: bool = False  # they are used before this site, and not by it


def describe_all(snapshot: Snapshot, names: Iterable[str], rows: torch.Tensor) -> list[str]:
    """Give a sentence for each of these operands that is non-finite in these rows."""
    return [sentence for name in names if (sentence := describe(snapshot, name, rows))]


def describe(snapshot: Snapshot, name: str, rows: torch.Tensor) -> str | None:
    """Describe the non-finite values in these rows of an operand, if it has any."""
    saved = snapshot.tensors[name]
    if saved.tensor.dtype not in FLOATS:
        return None
    counts = {"NaN": 0, "+Inf": 0, "-Inf": 0}
    bad_rows: list[int] = []
    heads: set[int] = set()
    for numbers, values in pieces(saved, rows):
        bad = non_finite(values, allow_mask=saved.masked)
        if not bad.any():
            continue
        wrong = values.float()[bad]
        for kind, test in zip(counts, (torch.isnan, torch.isposinf, torch.isneginf), strict=True):
            counts[kind] += int(test(wrong).sum())
        bad_rows += numbers[bad.reshape(len(bad), -1).any(1)].tolist()
        if bad.dim() == 3 and operation_of(snapshot).columns is Columns.HEADS:
            heads |= {
                (saved.head or 0) + head for head in bad.any(2).any(0).nonzero()[:, 0].tolist()
            }
    if not bad_rows:
        return None
    amounts = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    where = numbered("key" if saved.axis == "keys" else "row", bad_rows)
    return f"{name} has {amounts} in {where}{', ' + numbered('head', heads) if heads else ''}."


def pieces(saved: Saved, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the numbers and values of those `rows` that were kept, a few at a time."""
    if saved.tensor.numel() and len(held := saved.held(rows)):
        for numbers in held.split(max(1, _PIECE // saved.tensor[0].numel())):
            yield numbers, saved.take(numbers)


def own_rows(snapshot: Snapshot, name: str) -> torch.Tensor:
    """Give the rows of an operand that the bad rows read, if each row reads only its own."""
    saved = snapshot.tensors[name]
    return snapshot.bad_row_numbers if saved.axis == "rows" else saved.row_numbers()


def weight_faults(snapshot: Snapshot, name: str) -> Iterator[str]:
    """Say where a weight is non-finite, or is zero although the kernel divides by it.

    Any other zero is innocent: a block of zeros has a scale of zero, which only multiplies.
    """
    tensor = snapshot.tensors[name].tensor
    yield from describe_all(snapshot, [name], torch.arange(len(tensor)))
    divides = tensor.dtype in FLOATS and name in snapshot.scalars.get("divisors", [])
    if divides and (magnitudes(tensor) == 0).any():
        yield f"{name} divides, and is zero."


def _bad_weights(snapshot: Snapshot) -> list[str]:
    names = snapshot.with_role(Role.WEIGHT)
    return [f"The parameter {line}" for name in names for line in weight_faults(snapshot, name)]


def large_offsets(snapshot: Snapshot, last_block: int = 0) -> list[str]:
    """Note each operand in which the bad rows lie so far in that a 32-bit offset would wrap."""
    ends = {"rows": ("row", max(snapshot.bad_rows, default=0)), "blocks": ("block", last_block)}
    found = []
    for name, saved in snapshot.tensors.items():
        noun, last = ends.get(str(saved.axis), ("", 0))
        if saved.source is None or not last:
            continue
        elements = (last + 1) * saved.source.strides[0]
        if elements * saved.tensor.itemsize > _INT32:
            unit = "elements" if elements > _INT32 else "bytes"
            found.append(
                f"In {name}, {noun} {last} at a stride of {saved.source.strides[0]} reaches past "
                f"2^31 {unit}, where a 32-bit offset wraps."
            )
    return found


@dataclass(frozen=True)
class Diagnosis:
    """What is particular to an operation in the search for a cause, which `diagnosis` drives."""

    # Decides the cause alone, in place of all the hooks below but `notes`.
    decide: Callable[[Snapshot], Finding] | None = None
    # Sentences about the bad rows that come before the evidence for any cause.
    context: Callable[[Snapshot], list[str]] = lambda _: []
    bad_weights: Callable[[Snapshot], list[str]] = _bad_weights
    # The rows of an operand that the bad rows read. Other requests' rows do not count.
    rows_read: Callable[[Snapshot, str], torch.Tensor] = own_rows
    # Looks for the fault in what earlier steps or other ranks stored, if the inputs are finite.
    stored_state: Callable[[Snapshot], Finding | None] = lambda _: None
    # Says how an intermediate went bad although the operands were finite.
    inner_faults: Callable[[Snapshot], list[str]] = lambda _: []
    # Whether this rank did no work for any of the live rows that stayed finite.
    skipped_good_rows: Callable[[Snapshot], bool] = lambda _: False
    # Facts that hint at a kind of kernel bug. They never change the cause.
    notes: Callable[[Snapshot], list[str]] = large_offsets
