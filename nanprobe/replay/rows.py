"""Rearranges a snapshot's rows, and keeps the strides that may be the fault."""

import math
from dataclasses import replace

import torch

from nanprobe.incident.snapshot import Saved, Snapshot, Source
from nanprobe.numerics.formats import as_integers
from nanprobe.numerics.strides import span
from nanprobe.reference.base import UnavailableError

MOST_BYTES = 1 << 30  # that a snapshot may grow to, whatever sizes it claims


def gather(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A copy of these rows, each with the gap that follows it. The row -1 is zeros."""
    bits, step, is_kept = as_integers(tensor), tensor.stride(0), rows >= 0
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
    """The same operand, as if the kernel had been given `tensor`."""
    address = saved.source.address_mod_256 if saved.source else 0
    source = Source([*tensor.shape], [*tensor.stride()], 0, address)
    return replace(saved, tensor=tensor, first_row=0, source=source)


def is_whole(snapshot: Snapshot) -> bool:
    return not any(map(_is_cut, snapshot.tensors.values()))


def restored(snapshot: Snapshot) -> Snapshot | None:
    """A partial snapshot at its call's full size, since kernels are chosen by shape.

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
