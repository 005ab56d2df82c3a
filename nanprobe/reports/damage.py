"""Reduces a snapshot's outputs to small maps of where they are non-finite.

A map holds no magnitudes, which could tell one token from another.
"""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.numerics.formats import FLOATS
from nanprobe.operations import operation_of
from nanprobe.operations.spec import Columns
from nanprobe.reports.analysis import FINITE, INF, MASKED, NAN, Band, DamageMap

_Counts = NDArray[np.int64]  # rows, then the states in this order, then cells
_STATES = (NAN, INF, MASKED)
_MAPS, _CANDIDATES = 2, 4
_BANDS = 28
_CELLS = 64
_MOST_CELLS = {Columns.FEATURES: _CELLS, Columns.HEADS: 128, Columns.VOCABULARY: 1}
_ROWS = 1 << 14  # around the first bad one
_PIECE = 1 << 22  # elements at a time


def damage_maps(record: Record, snapshot: Snapshot) -> list[DamageMap]:
    """Map the outputs that are damaged in the bad rows, or else the first output."""
    outputs = [
        (name, saved)
        for name, saved in snapshot.outputs.items()
        if saved.tensor.dtype in FLOATS and saved.tensor.numel()
    ]
    outputs.sort(key=lambda item: item[0] != "output")
    maps = [_map(record, snapshot, name, saved) for name, saved in outputs[:_CANDIDATES]]
    return [each for each in maps if any(map(_is_damaged, each.bands))][:_MAPS] or maps[:1]


def _is_damaged(band: Band) -> bool:
    return band.blamed and not {NAN, INF}.isdisjoint(band.cells.lower())


def _map(record: Record, snapshot: Snapshot, name: str, saved: Saved) -> DamageMap:
    tensor = saved.tensor
    bad = [row - saved.first_row for row in snapshot.bad_rows]
    first_bad = min((row for row in bad if 0 <= row < len(tensor)), default=0)
    start = max(0, min(first_bad - _ROWS // 2, len(tensor) - _ROWS))
    window = tensor[start : start + _ROWS]
    rows = np.arange(len(window)) + start + saved.first_row
    operand = operation_of(snapshot).operand(name)
    unit = operand.columns or operation_of(snapshot).columns
    first, count = 0, tensor[0].numel()
    if unit is Columns.HEADS and tensor.dim() == (2 if operand.is_lse else 3):
        first, count = saved.head or 0, tensor.shape[1]
    elif unit is Columns.HEADS:
        unit = Columns.FEATURES
    cells = min(count, _MOST_CELLS[unit])
    edges = np.arange(cells + 1) * count // cells * (tensor[0].numel() // count)
    counts = _count(window, edges, masked=saved.masked)
    padding, blamed = rows >= snapshot.live_rows, np.isin(rows, snapshot.bad_rows)
    owners = _owners(record, snapshot, rows)
    looks = (counts > 0).reshape(len(rows), -1)
    bands = []
    for low, high in itertools.pairwise(_cuts(padding, blamed, looks, owners)):
        total, sizes = counts[low:high].sum(0), np.diff(edges) * (high - low)
        text = (
            _sorted_cells(total[:, 0], sizes[0])
            if unit is Columns.VOCABULARY
            else _cells(total, sizes)
        )
        owner = int(owners[low]) if owners[low] == owners[high - 1] >= 0 else None
        flags = bool(padding[low]), bool(blamed[low:high].any())
        bands.append(Band(int(rows[low]), high - low, text, *flags, owner))
    source = saved.source.shape[:1] if saved.source else []
    return DamageMap(name, unit, first, count, max([*source, saved.first_row + len(tensor)]), bands)


def _count(tensor: torch.Tensor, edges: NDArray[np.int64], *, masked: bool) -> _Counts:
    counts = np.zeros((len(tensor), len(_STATES), len(edges) - 1), np.int64)
    step = max(1, _PIECE // int(edges[-1]))
    for start in range(0, len(tensor), step):
        piece = tensor[start : start + step]
        values = (piece if piece.dtype == torch.float64 else piece.float()).numpy()
        values = values.reshape(len(piece), -1)
        if np.isfinite(values).all():
            continue
        mask = (values == -np.inf) & masked
        for state, found in enumerate((np.isnan(values), np.isinf(values) & ~mask, mask)):
            counts[start : start + step, state] = np.add.reduceat(found, edges[:-1], 1, np.int32)
    return counts


def _owners(record: Record, snapshot: Snapshot, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Find each row's request. It is -1 for rows that are not the batch's tokens."""
    requests, unknown = record.batch.requests, np.full(len(rows), -1)
    ends = np.cumsum([max(request.query_len, 0) for request in requests], dtype=np.float64)
    are_tokens = operation_of(snapshot).rows_are_tokens
    if not requests or not are_tokens or record.feeds or snapshot.scalars.get("combines_ranks"):
        return unknown
    places = np.searchsorted(ends, np.array(snapshot.bad_rows) + snapshot.row_base, "right")
    if not all(place < len(requests) and requests[place].affected for place in set(places)):
        return unknown
    owners = np.searchsorted(ends, rows + snapshot.row_base, "right")
    return np.where((rows < snapshot.live_rows) & (owners < len(requests)), owners, unknown)


def _cuts(*traits: NDArray[np.generic]) -> list[int]:
    """Split rows into bands by their traits. Drop the last traits until there are few enough."""
    count = len(traits[0])
    changes = [
        set(
            (
                (each[1:] != each[:-1]).reshape(count - 1, each[0].size).any(1).nonzero()[0] + 1
            ).tolist()
        )
        for each in traits
    ]
    for kept in range(len(traits), 1, -1):
        if len(cuts := {0, count}.union(*changes[:kept])) <= _BANDS + 1:
            break
    else:
        cuts = {count} | changes[0]
    if kept < len(traits) - 1:  # the damage itself is too varied, so even bands sample it
        cuts |= set(range(0, count, -(-count // max(_BANDS - len(cuts), 1))))
    return sorted(cuts)


def _cells(counts: _Counts, sizes: NDArray[np.int64]) -> str:
    def letter(cell: _Counts, size: int) -> str:
        found = next(((s, n) for s, n in zip(_STATES, cell, strict=True) if n), (FINITE, 0))
        return found[0].upper() if found[1] == size else found[0]

    return "".join(map(letter, counts.T, sizes))


def _sorted_cells(counts: _Counts, size: int) -> str:
    """Show only each state's share of a row, since a column of logits is a token id."""
    amounts = dict(zip("".join(_STATES).upper(), counts.tolist(), strict=True))
    amounts[FINITE] = int(size) - sum(amounts.values())
    widths = {state: max(1, _CELLS * n // int(size)) for state, n in amounts.items() if n}
    widths[max(widths, key=widths.__getitem__)] += _CELLS - sum(widths.values())
    return "".join(state * width for state, width in widths.items())
