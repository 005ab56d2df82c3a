"""Picks rows and requests out of a snapshot. Strides are kept, since they may be the fault."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Saved, Snapshot, Source
from nanprobe.numerics.formats import as_integers
from nanprobe.numerics.strides import span
from nanprobe.operations import operation_of
from nanprobe.operations.common.aliasing import rejoined

MOST_BYTES = 1 << 30  # that a snapshot may grow to, whatever sizes it claims


def gather(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Copy these rows, each with the gap that follows it. The row -1 gives zeros."""
    bits = as_integers(tensor)
    step = tensor.stride(0)
    is_kept = rows >= 0
    shape, cell = (len(rows), *bits.shape[1:]), span(bits.shape[1:], bits.stride()[1:])
    if len(rows) * max(step, cell) * bits.element_size() > MOST_BYTES and len(rows) > len(bits):
        raise UnavailableError("its rows would take too much memory")
    if step < cell or not cell:  # the rows are interleaved, as an LSE's are
        order = sorted(range(bits.dim()), key=bits.stride().__getitem__, reverse=True)
        result = torch.empty_permuted(shape, order, dtype=bits.dtype).zero_()
        result[is_kept] = bits[rows[is_kept]]
        return result.view(tensor.dtype)
    flat = bits.new_zeros(span(shape, bits.stride()))
    cells = bits.as_strided((len(bits), cell), (step, 1))
    torch.index_select(
        cells, 0, rows.clamp(min=0), out=(copies := flat.as_strided((len(rows), cell), (step, 1)))
    )
    copies[~is_kept] = 0
    has_gap = (is_kept & (rows < len(bits) - 1))[:-1]
    if step > cell and has_gap.any():
        gaps = bits.as_strided(
            (len(bits) - 1, step - cell), (step, 1), bits.storage_offset() + cell
        )
        new_gaps = flat.as_strided((len(rows) - 1, step - cell), (step, 1), cell)
        new_gaps[has_gap] = gaps[rows[:-1][has_gap]]
    return flat.as_strided(shape, bits.stride()).view(tensor.dtype)


def holding(saved: Saved, tensor: torch.Tensor) -> Saved:
    """Replace an operand's data, as if the kernel had been given `tensor`."""
    address = saved.source.address_mod_256 if saved.source else 0
    source = Source([*tensor.shape], [*tensor.stride()], 0, address)
    return replace(saved, tensor=tensor, first_row=0, source=source)


def is_whole(snapshot: Snapshot) -> bool:
    return not any(map(_is_cut, snapshot.tensors.values()))


def restored(snapshot: Snapshot) -> Snapshot | None:
    """Grow a partial snapshot back to its call's size, since kernels are chosen by shape.

    Missing rows are zeros, and missing heads copy the one that was kept. None if it is too large.
    """
    cut = {name: saved for name, saved in snapshot.tensors.items() if _is_cut(saved)}
    if sum(map(_full_bytes, cut.values())) > MOST_BYTES:
        return None
    whole = {name: _restored(saved) for name, saved in cut.items()}
    bad_rows = snapshot.held_bad_rows().tolist()
    return replace(snapshot, tensors=snapshot.tensors | whole, bad_rows=bad_rows)


def _is_cut(saved: Saved) -> bool:
    has_rows = saved.axis in ("rows", "keys")
    return has_rows and saved.source is not None and saved.source.shape != [*saved.tensor.shape]


def _full_bytes(saved: Saved) -> int:
    assert saved.source is not None
    shape, strides = saved.source.shape, saved.source.strides
    if min(*shape, *strides) < 0:
        raise UnavailableError("a tensor's source has a negative size or stride")
    size = max(span(shape, strides), math.prod(shape)) * saved.tensor.element_size()
    return max(size, shape[0] * torch.int64.itemsize)  # each row is given a number


def _restored(saved: Saved) -> Saved:
    assert saved.source is not None
    shape, strides, tensor = saved.source.shape, saved.source.strides, saved.tensor
    if saved.head is None and [*tensor.stride()] == strides and strides[0] == max(strides):
        rows = torch.arange(shape[0]) - saved.first_row
        whole = gather(tensor, rows.masked_fill(rows >= len(tensor), -1))
    else:
        bits = as_integers(tensor).new_zeros(span(shape, strides)).as_strided(shape, strides)
        bits[saved.first_row : saved.first_row + len(tensor)] = as_integers(tensor)
        whole = bits.view(tensor.dtype)
    return replace(saved, tensor=whole, first_row=0, head=None)


@dataclass(frozen=True)
class Part:
    """One request's rows and keys, numbered as in the call. Paged keys are positions."""

    place: int  # in the record's batch
    rows: range
    keys: range | None = None  # None at a site that has none
    entry: int = 0  # in the call's index tensors


def parts_of(record: Record, snapshot: Snapshot) -> list[Part]:
    """Split a call into a part for each live request whose rows were kept."""
    output = snapshot.operand("output")
    held = range(output.first_row, min(output.first_row + len(output.tensor), snapshot.live_rows))
    ends = list(itertools.accumulate(each.query_len for each in record.batch.requests))

    def place_of(row: int) -> int:
        return bisect.bisect_right(ends, snapshot.row_base + row)

    operation = operation_of(snapshot)
    if spans := operation.replay.spans(snapshot):
        found = [
            Part(place_of(rows.start), rows, keys, at) for at, (rows, keys) in enumerate(spans)
        ]
        return [
            each
            for each in found
            if each.rows.start in held and each.rows.stop - 1 in held and each.rows
        ]
    if owners := operation.replay.owners(snapshot):
        places = owners[held.start : held.stop]
    elif not operation.rows_are_tokens or record.feeds or snapshot.live_rows == len(ends):
        places = list(held)
    else:
        places = [*map(place_of, held)]
    runs = itertools.groupby(zip(places, held, strict=True), key=lambda pair: pair[0])
    groups = ((place, [row for _, row in run]) for place, run in runs)
    return [Part(place, range(rows[0], rows[-1] + 1)) for place, rows in groups]


def padding_of(snapshot: Snapshot) -> range:
    output = snapshot.operand("output")
    return range(max(snapshot.live_rows, output.first_row), output.first_row + len(output.tensor))


def with_bad_row(parts: Sequence[Part], rows: Sequence[int]) -> Part:
    """Find the first part that has one of these rows."""
    wanted = set(rows)
    if not (found := [part for part in parts if not wanted.isdisjoint(part.rows)]):
        raise UnavailableError("no request that was kept has a bad row")
    return found[0]


def cut(snapshot: Snapshot, parts: Sequence[Part], padding: range) -> Snapshot:
    """Cut a call down to these parts. Strides and block ids stay as they are."""
    live = [row for part in parts for row in part.rows]
    wanted = {"rows": torch.tensor([*live, *padding], dtype=torch.int64)}
    if any(saved.axis == "keys" for saved in snapshot.tensors.values()):
        wanted["keys"] = torch.cat([_numbers(part.keys) for part in parts])
    tensors = {}
    for name, saved in snapshot.tensors.items():
        if (rows := wanted.get(str(saved.axis))) is None:
            tensors[name] = saved
        elif saved.role != Role.OUTPUT and snapshot.is_overwritten(name):
            continue  # as a copy, it would pass for the input
        elif len(saved.held(rows)) == len(rows):
            tensors[name] = holding(saved, gather(saved.tensor, rows - saved.first_row))
    inputs = [n for n, x in tensors.items() if x.axis in wanted and x.role != Role.OUTPUT]
    copies, originals = (
        {n: each[n].tensor for n in inputs} for each in (tensors, snapshot.tensors)
    )
    for name, tensor in rejoined(copies, originals).items():
        tensors[name] = replace(tensors[name], tensor=tensor)
    bad = set(snapshot.bad_rows)
    result = replace(
        snapshot,
        tensors=tensors,
        scalars=dict(snapshot.scalars),
        live_rows=len(live),
        bad_rows=[new for new, old in enumerate(live) if old in bad],
        row_base=0,
    )
    operation_of(snapshot).replay.reindex(result, parts, len(padding))
    return result


def _numbers(keys: range | None) -> torch.Tensor:
    keys = keys or range(0)
    if len(keys) > 1 << 26:
        raise UnavailableError("the number of keys is not plausible")
    return torch.arange(keys.start, keys.stop)
