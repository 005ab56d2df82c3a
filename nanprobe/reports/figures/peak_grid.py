"""Reduces a timeline to a grid that is small enough to draw."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nanprobe.incident.record import Origin
from nanprobe.incident.timeline import Timeline
from nanprobe.reports.figures.svg import site_label

_PART_ROWS = 26  # with more, the parts of a layer share a row
_ROWS = 132
_COLUMNS = 256


@dataclass(frozen=True)
class Grid:
    peaks: NDArray[np.float64]  # rows by columns, and negative where nothing ran
    labels: list[str]
    steps: list[int]  # the first of each column; the last column is the incident's step alone
    origin: int | None  # its row


def reduce_timeline(timeline: Timeline, origin: Origin) -> Grid | None:
    """None if no site ran."""
    peaks, order = timeline.activity["peak"], timeline.activity["order"]
    if not (ran := np.flatnonzero((order > 0).any(0)).tolist()):
        return None
    names, places = timeline.sites["name"].tolist(), _places(order)
    labels, rows = _rows(timeline, sorted(ran, key=lambda site: places[site]), places)
    size = -(-len(rows) // _ROWS)
    rows = [[s for row in rows[at : at + size] for s in row] for at in range(0, len(rows), size)]
    last = len(peaks) - 1
    starts = [*range(0, last, max(1, -(-last // _COLUMNS))), last]
    # The maximum keeps a NaN.
    columns = np.maximum.reduceat(peaks, starts, axis=0).astype(np.float64)
    # A sampler's stage, or a module inside a site, has no column of its own.
    found = [s for s in ran if names[s] == origin.site] or [
        s for s in ran if order[last, s] == origin.order > 0
    ]
    return Grid(
        np.stack([columns[:, sites].max(1) for sites in rows]),
        labels[::size],
        timeline.steps["step"][starts].tolist(),
        next((at for at, sites in enumerate(rows) if found and found[0] in sites), None),
    )


def _rows(
    timeline: Timeline, ran: list[int], places: NDArray[np.float64]
) -> tuple[list[str], list[list[int]]]:
    """Each row's label and its sites. Prefill and decode share a row, since few steps have both."""
    names, kinds, numbers = (timeline.sites[key].tolist() for key in ("name", "kind", "layer"))
    layers: dict[str, dict[str, list[int]]] = {}
    for site in ran:
        layer = numbers[site]
        is_attention = layer >= 0 and kinds[site].startswith(("attention", "kv_write"))
        part = site_label("attention" if is_attention else names[site], layer)
        parts = layers.setdefault(f"layer {layer}" if layer >= 0 else part, {})
        parts.setdefault(part, []).append(site)
    whole = {name: [s for each in parts.values() for s in each] for name, parts in layers.items()}
    ordered = sorted(layers, key=lambda name: places[whole[name]].mean())
    rows = {part: sites for name in ordered for part, sites in layers[name].items()}
    if len(rows) > _PART_ROWS:
        rows = {name: whole[name] for name in ordered}
    return list(rows), list(rows.values())


def _places(order: NDArray[np.int32]) -> NDArray[np.float64]:
    """How far through its steps each site runs, from 0 to 1. Steps differ in their launches."""
    weights = 1 / np.maximum(order.max(1), 1)
    places: NDArray[np.float64] = np.einsum("s,sn->n", weights, order)
    places /= np.maximum((order > 0).sum(0), 1)
    return places
