"""Peak magnitudes across layers and steps, and beside them the incident's step against the rest."""

import bisect
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nanprobe.engines.profile import words_of
from nanprobe.incident import Cause
from nanprobe.incident.record import Origin, Record
from nanprobe.incident.timeline import Timeline
from nanprobe.operations import kind_named
from nanprobe.reports.figures import Canvas, Figure, runs, site_label, stride
from nanprobe.text import capitalized

_LEFT, _RIGHT = 156, 690  # of the heat map
_FROM, _TO, _BEYOND = 722, 868, 900  # the profile's scale, and its place for NaN and Inf
_TOP, _BELOW = 30, 56
_SHADES = 9
_LINE = 14  # the height of a label
_PART_ROWS = 26  # with more, the parts of a layer share a row
_ROWS = 132
_COLUMNS = 256


@dataclass(frozen=True)
class Grid:
    peaks: NDArray[np.float64]  # rows by columns, and negative where nothing ran
    labels: list[str]
    steps: list[int]  # the first of each column; the last column is the incident's step alone
    origin: int | None  # its row


def peaks_figure(record: Record, timeline: Timeline | None) -> Figure:
    words = words_of(record.environment)
    step, rank = words.step, f" on rank {record.origin.rank}" if words.is_server else ""
    grid = reduce_timeline(timeline, record.origin) if timeline else None
    if not timeline or not grid:
        return Figure(f"This copy of the incident has no timeline of the {step}s before it.")
    events = timeline.events["step"].tolist()
    has_events = (plot := _Plot(grid, step)).draw_events(events)
    plot.draw_cells()
    plot.draw_profile()
    plot.draw_axes()
    plot.draw_origin("captured" if record.cause == Cause.MANUAL else "origin")
    states = [("nan", "NaN", np.isnan(grid.peaks)), ("inf", "Inf", np.isposinf(grid.peaks))]
    states.append(("idle", "Did not run", grid.peaks < 0))
    legend = [(style, label) for style, label, cells in states if cells.any()]
    legend += [
        ("now round", f"This {step}"),
        *([("range", f"Earlier {step}s")] if len(grid.steps) > 1 else []),
    ]
    return Figure(
        f"The largest output magnitude{rank}. {capitalized(step)}s run from left to right, "
        f"and each {step} from top to bottom.",
        plot.canvas.markup(),
        legend + ([("event", "An event, listed below")] if has_events else []),
    )


class _Plot:
    def __init__(self, grid: Grid, step: str) -> None:
        self._grid, self._step = grid, step
        rows, columns = grid.peaks.shape
        self._row = max(4, min(24, 460 // rows))
        self._bottom = _TOP + rows * self._row
        self.canvas = Canvas(self._bottom + _BELOW, f"Peak magnitude by layer and {step}")
        # The incident's step is never too narrow to see.
        last = max((_RIGHT - _LEFT) / columns, 12)
        self._edges = [*np.linspace(_LEFT, _RIGHT - last, columns).tolist(), _RIGHT]
        finite = grid.peaks[np.isfinite(grid.peaks) & (grid.peaks > 0)]
        low, high = (finite.min(), finite.max()) if finite.size else (1.0, 1.0)
        self._low, self._high = float(low), float(max(high, min(low, 1e300) * 2))

    def draw_cells(self) -> None:
        for row, peaks in enumerate(self._grid.peaks.tolist()):
            gap = 1 if self._row > 10 else 0
            for style, start, stop in runs(map(self._style, peaks)):
                left, right = self._edges[start], self._edges[stop]
                self.canvas.box(style, left, _TOP + row * self._row, right - left, self._row - gap)
        self.canvas.line("gap", self._edges[-2], _TOP, self._edges[-2], self._bottom)

    def draw_events(self, steps: list[int]) -> bool:
        first, last = self._grid.steps[0], self._grid.steps[-1]
        inside = (step for step in steps if first <= step < last)
        places = {bisect.bisect_right(self._grid.steps, step) for step in inside}
        for place in sorted(places):
            self.canvas.box("event", self._edges[place] - 1.5, _TOP - 9, 3, 7)
        return bool(places)

    def draw_profile(self) -> None:
        canvas, radius = self.canvas, min(3.5, max(self._row / 2.6, 2))
        for x, label in ((_FROM, self._low), (_TO, self._high)):
            canvas.line("grid", x, _TOP, x, self._bottom)
            canvas.text("muted middle", x, self._bottom + 13, _number(label))
        for row, peaks in enumerate(self._grid.peaks[:, :-1]):
            if (earlier := peaks[np.isfinite(peaks) & (peaks >= 0)]).size:
                left, right = self._x(earlier.min()) - 2, self._x(earlier.max()) + 2
                canvas.box("range", left, self._y(row) - radius, right - left, 2 * radius)
        for row, peak in enumerate(self._grid.peaks[:, -1].tolist()):
            if math.isnan(peak) or peak == math.inf:
                canvas.dot(self._style(peak), _BEYOND, self._y(row), radius)
            elif peak >= 0:
                canvas.dot("now", self._x(peak), self._y(row), radius)
        canvas.text("muted", _FROM, 14, f"This {self._step} and earlier ones")

    def draw_axes(self) -> None:
        canvas, grid, y = self.canvas, self._grid, self._bottom + 13
        rows = range(0, len(grid.labels), stride(_LINE, self._row))
        shown: list[int] = []
        for row in [*([] if grid.origin is None else [grid.origin]), len(grid.labels) - 1, *rows]:
            if all(abs(row - other) * self._row >= _LINE for other in shown):
                shown.append(row)
                style = "strong end" if row == grid.origin else "muted end"
                canvas.text(style, _LEFT - 8, self._y(row), grid.labels[row], _LEFT - 8)
        label = f"{self._step} {grid.steps[-1]:,}"
        room, last = len(label) * 7 + 24, len(grid.steps) - 1
        for column in range(0, last, stride(room, self._edges[1] - _LEFT)):
            if self._edges[column] < _RIGHT - 2 * room + 40:
                canvas.line("grid", self._edges[column], y - 13, self._edges[column], y + 5)
                canvas.text("muted", self._edges[column] + 4, y, f"{grid.steps[column]:,}")
        canvas.text("strong end", _RIGHT, y, label)
        for shade in range(_SHADES):
            canvas.box(f"h{shade}", _LEFT + shade * 18, y + 26, 18, 10)
        canvas.text("muted end", _LEFT - 8, y + 31, _number(self._low))
        scale = f"{_number(self._high)}, on a log scale"
        canvas.text("muted", _LEFT + _SHADES * 18 + 8, y + 31, scale)

    def draw_origin(self, label: str) -> None:
        if (row := self._grid.origin) is not None:
            left, y = self._edges[-2], self._y(row)
            height = max(self._row, 8)
            self.canvas.box("ring", left, y - height / 2 - 0.5, _RIGHT - left, height)
            if has_earlier_steps := left > _LEFT:
                self.canvas.line("pointer", left - 14, y, left, y)
            self.canvas.tag((left if has_earlier_steps else _RIGHT) - 12, y, label)

    def _share(self, peak: float) -> float:
        low = math.log(self._low)
        return (math.log(max(peak, self._low)) - low) / (math.log(self._high) - low or 1)

    def _style(self, peak: float) -> str:
        if math.isnan(peak) or peak == math.inf:
            return "nan" if math.isnan(peak) else "inf"
        return "idle" if peak < 0 else f"h{min(int(self._share(peak) * _SHADES), _SHADES - 1)}"

    def _x(self, peak: float) -> float:
        return _FROM + self._share(peak) * (_TO - _FROM)

    def _y(self, row: int) -> float:
        return _TOP + (row + 0.5) * self._row


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 100_000 else f"{value:.2g}"


def reduce_timeline(timeline: Timeline, origin: Origin) -> Grid | None:
    """Reduce a timeline to the figure's grid. Return None if no site ran."""
    peaks, order = timeline.activity["peak"], timeline.activity["order"]
    if not (ran := np.flatnonzero((order > 0).any(0)).tolist()):
        return None
    names, places = timeline.sites["name"].tolist(), _places(order)
    labels, rows = _grid_rows(timeline, sorted(ran, key=lambda site: places[site]), places)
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


def _grid_rows(
    timeline: Timeline, ran: list[int], places: NDArray[np.float64]
) -> tuple[list[str], list[list[int]]]:
    """Give each row's label and sites. Prefill and decode share one, as few steps have both."""
    names, kinds, numbers = (timeline.sites[key].tolist() for key in ("name", "kind", "layer"))
    layers: dict[str, dict[str, list[int]]] = {}
    for site in ran:
        layer = numbers[site]
        shared = kind_named(kinds[site]).part_of_layer if layer >= 0 else ""
        part = site_label(shared or names[site], layer)
        parts = layers.setdefault(f"layer {layer}" if layer >= 0 else part, {})
        parts.setdefault(part, []).append(site)
    whole = {name: [s for each in parts.values() for s in each] for name, parts in layers.items()}
    ordered = sorted(layers, key=lambda name: places[whole[name]].mean())
    rows = {part: sites for name in ordered for part, sites in layers[name].items()}
    if len(rows) > _PART_ROWS:
        rows = {name: whole[name] for name in ordered}
    return list(rows), list(rows.values())


def _places(order: NDArray[np.int32]) -> NDArray[np.float64]:
    """Place each site from 0 to 1 within a step, since steps differ in their launches."""
    weights = 1 / np.maximum(order.max(1), 1)
    places: NDArray[np.float64] = np.einsum("s,sn->n", weights, order)
    places /= np.maximum((order > 0).sum(0), 1)
    return places
