"""What replay needs from an operation, and the what-ifs that fit every operation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from nanprobe.incident import Role
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Saved, Snapshot, Source
from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.numerics.fp8 import is_fp8
from nanprobe.numerics.strides import span_bytes
from nanprobe.operations import operation_of
from nanprobe.operations.common.call import Kernel, Noise, packed_strides
from nanprobe.operations.common.rows import Part, cut, gather, padding_of, parts_of, with_bad_row


@dataclass(frozen=True)
class Change:
    """A what-if: one change to a failing call, and what it means if that cures the fault."""

    name: str
    action: str
    meaning: str
    # Returns a new snapshot, or None if it would change nothing.
    edit: Callable[[Snapshot, Record], Snapshot | None]


def zero_padding(snapshot: Snapshot, _: Record) -> Snapshot | None:
    changed = {}
    for name, saved in _activations(snapshot).items():
        rows = saved.row_numbers()
        if (
            saved.axis == "rows"
            and saved.role != Role.OUTPUT
            and (rows >= snapshot.live_rows).any()
        ):
            kept = (rows - saved.first_row).masked_fill(rows >= snapshot.live_rows, -1)
            changed[name] = replace(saved, tensor=gather(saved.tensor, kept))
    return with_tensors(snapshot, changed)


def contiguous(snapshot: Snapshot, _: Record) -> Snapshot | None:
    # An LSE only looks strided, because the snapshot holds its transpose.
    operand = operation_of(snapshot).operand
    kept = {name: each for name, each in _activations(snapshot).items() if not operand(name).is_lse}
    return with_tensors(
        snapshot, {name: _packed(each) for name, each in kept.items() if _has_gaps(each)}
    )


def to_bfloat16(snapshot: Snapshot, _: Record) -> Snapshot | None:
    """Convert float16 and FP8 activations to bfloat16, the widest range that kernels take."""
    narrow = {
        name: _converted(saved, torch.bfloat16)
        for name, saved in _activations(snapshot).items()
        if saved.tensor.dtype == torch.float16 or is_fp8(saved.tensor)
    }
    return with_tensors(snapshot, narrow)


def request_alone(snapshot: Snapshot, record: Record) -> Snapshot | None:
    """Drop the other requests. The padding stays, or this would cure what `zero_padding` does."""
    parts = parts_of(record, snapshot)
    if len(parts) < 2:
        return None
    return cut(snapshot, [with_bad_row(parts, snapshot.bad_rows)], padding_of(snapshot))


def to_float64(snapshot: Snapshot, _: Record) -> Snapshot | None:
    """Widen only the output, whose dtype sets the precision in which the reference runs."""
    outputs = snapshot.outputs.items()
    narrow = {name: each for name, each in outputs if each.tensor.dtype != torch.float64}
    return with_tensors(
        snapshot, {name: _converted(each, torch.float64) for name, each in narrow.items()}
    )


def _activations(snapshot: Snapshot) -> dict[str, Saved]:
    floats = (item for item in snapshot.tensors.items() if item[1].tensor.dtype in FLOATS)
    return {name: saved for name, saved in floats if saved.role != Role.WEIGHT}


def _has_gaps(saved: Saved) -> bool:
    """Whether an operand was strided. Pages are packed when saved, so ask their source."""
    if saved.axis == "blocks" and saved.source:
        return saved.source.strides != packed_strides(saved.source.shape)
    return not saved.tensor.is_contiguous()


def _packed(saved: Saved) -> Saved:
    tensor = as_integers(saved.tensor).contiguous().view(saved.tensor.dtype)
    source = saved.source and Source(saved.source.shape, packed_strides(saved.source.shape))
    return replace(saved, tensor=tensor, source=source)


def _converted(saved: Saved, dtype: torch.dtype) -> Saved:
    """Convert an operand's dtype, keeping its strides and the values in its gaps."""
    flat = span_bytes(saved.tensor).view(saved.tensor.dtype).to(dtype)
    return replace(saved, tensor=flat.as_strided(saved.tensor.shape, saved.tensor.stride()))


def with_tensors(snapshot: Snapshot, changed: dict[str, Saved]) -> Snapshot | None:
    return replace(snapshot, tensors=snapshot.tensors | changed) if changed else None


ZERO_PADDING = Change(
    "zero_padding", "zeroing the padding rows", "padding leaks into live rows", zero_padding
)
CONTIGUOUS = Change(
    "contiguous",
    "a contiguous copy of the operands",
    "the kernel mishandles their strides",
    contiguous,
)
WIDER_DTYPE = Change(
    "wider_dtype", "a wider dtype", "the fault depends on the dtype's range", to_bfloat16
)
REQUEST_ALONE = Change(
    "request_alone",
    "running the bad request alone",
    "the fault depends on the batch",
    request_alone,
)


@dataclass(frozen=True)
class Replay:
    """What is particular to an operation in `replay`, `minimize` and `report`."""

    kernels: Sequence[Kernel] = ()
    what_ifs: Sequence[Change] = (ZERO_PADDING, CONTIGUOUS, WIDER_DTYPE, REQUEST_ALONE)
    # Each request's rows and keys, for a call whose index tensors give them.
    spans: Callable[[Snapshot], list[tuple[range, range]]] = lambda _: []
    # Each row's place in the batch, for a call that records it.
    owners: Callable[[Snapshot], list[int]] = lambda _: []
    # Updates the indices of a snapshot that was just cut down to these parts and padding rows.
    reindex: Callable[[Snapshot, Sequence[Part], int], None] = lambda *_: None
    # Moves KV blocks to low ids, for a cache that would not fit on the device at its own.
    compact: Callable[[Snapshot, Record], Snapshot | None] = lambda *_: None
    # Drops the weights that the bad rows do not use, or returns None.
    prune: Callable[[Snapshot], Snapshot | None] = lambda _: None
    # Makes random operands fit to run, and removes the user data that the scalars hold.
    randomize: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot
    # Gives the generator for an operand whose format needs another than normal values.
    noise_for: Callable[[Snapshot, str], Noise | None] = lambda *_: None
    # Changes a random snapshot so that the kernel is given the random values as they are.
    simplify: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot
    # Hides the token ids in a snapshot that goes into a bundle. The note tells its reader so.
    redact: Callable[[Snapshot], Snapshot] | None = None
    redaction_note: str = ""
