"""The damage: an output's rows by its heads or columns, with the padding set apart."""

from nanprobe.engines.profile import words_of
from nanprobe.incident import Cause
from nanprobe.incident.record import Record
from nanprobe.operations.spec import Columns
from nanprobe.reports.analysis import FINITE, INF, MASKED, NAN, Analysis, Band, DamageMap
from nanprobe.reports.figures import WIDTH, Canvas, Figure, stride

_LEFT, _RIGHT = 156, 690
_TOP = 26
_PADDING_GAP = 30
_MAX_MAPS, _MAX_BANDS, _MAX_CELLS = 4, 64, 256  # a bundle's analysis is a stranger's file
_EMPTY = "empty"
_STYLES = {
    NAN.upper(): ("nan", "NaN"),
    NAN: ("nan some", "Some NaN"),
    INF.upper(): ("inf", "Inf"),
    INF: ("inf some", "Some Inf"),
    MASKED.upper(): ("masked", "Masked with -Inf"),
    MASKED: ("masked some", "Some masked"),
    _EMPTY: ("inf", "All -Inf, so no candidate"),
    FINITE: ("finite", "Finite"),
}


def damage_figures(record: Record, analysis: Analysis | None) -> list[Figure]:
    if analysis is None:
        return [Figure("This copy of the incident has no snapshot to draw it from.")]
    maps = [each for each in analysis.damage[:_MAX_MAPS] if each.bands]
    return [_figure(record, each) for each in maps] or [Figure("The snapshot holds no output.")]


def _figure(record: Record, damage: DamageMap) -> Figure:
    bands = sorted(damage.bands[:_MAX_BANDS], key=lambda band: band.padding)
    height = 24 if len(bands) <= 12 else 16
    live = sum(not band.padding for band in bands)
    bottom = _TOP + len(bands) * height + _PADDING_GAP * (live < len(bands))
    canvas = Canvas(bottom + 4, "A map of the non-finite values in the output")
    cells = min(max(len(bands[0].cells), 1), _MAX_CELLS)
    width = (_RIGHT - _LEFT) / cells
    gap = 0 if damage.unit == Columns.VOCABULARY else min(2, width / 6)
    tops = [_TOP + at * height + _PADDING_GAP * band.padding for at, band in enumerate(bands)]
    for band, top in zip(bands, tops, strict=True):
        for cell, state in enumerate(_states(band)[:cells]):
            style = _STYLES.get(state, _STYLES[FINITE])[0] + (" faded" if band.padding else "")
            canvas.box(style, _LEFT + cell * width, top, width - gap, height - 2)
    for band, top in zip(bands, tops, strict=True):
        style, middle = "strong" if band.blamed else "muted", top + height / 2 - 1
        canvas.text(f"{style} end", _LEFT - 8, middle, _rows(band.first_row, band.rows), _LEFT - 8)
        canvas.text(style, _RIGHT + 10, middle, _remark(record, band), WIDTH - _RIGHT - 10)
        if band.blamed and record.cause == Cause.MISMATCH:
            canvas.box("ring wrong", _LEFT, top, _RIGHT - _LEFT - gap, height - 2)
    if live < len(bands):
        y = tops[live] - _PADDING_GAP / 2 - 1
        canvas.line("grid dashed", _LEFT + 62, y, _RIGHT, y)
        canvas.text("muted", _LEFT, y, "Padding")
    _draw_axis(canvas, damage, cells)
    states = {state for band in bands for state in _states(band)}
    legend = [entry for state, entry in _STYLES.items() if state in states]
    return Figure(_caption(damage), canvas.markup(), legend)


def _draw_axis(canvas: Canvas, damage: DamageMap, cells: int) -> None:
    width = (_RIGHT - _LEFT) / cells
    if damage.unit == Columns.VOCABULARY:
        canvas.text("muted", _LEFT, 10, f"Shares of the {damage.count:,} logits in a row")
        return
    canvas.text("muted end", _LEFT - 8, 10, damage.unit, _LEFT - 8)
    every = 1 << (stride(44, width) - 1).bit_length()  # heads and widths are powers of two
    for cell in range(0, cells, every):
        label = f"{damage.first + cell * damage.count // cells:,}"
        is_one = damage.count == cells
        x = _LEFT + (cell + 0.5 * is_one) * width
        canvas.text("muted middle" if is_one else "muted", x, 10, label, every * width)


def _states(band: Band) -> list[str]:
    is_empty = band.blamed and set(band.cells) == {MASKED.upper()}
    return [_EMPTY if is_empty else state for state in band.cells]


def _rows(first: int, count: int) -> str:
    return f"row {first:,}" if count == 1 else f"rows {first:,} to {first + count - 1:,}"


def _remark(record: Record, band: Band) -> str:
    noun = words_of(record.environment).request
    if band.padding:
        return f"belongs to no {noun}"
    words = [] if band.request is None else [f"{noun} {band.request}"]
    if band.blamed and record.cause != Cause.MANUAL:
        words.append("disagrees" if record.cause == Cause.MISMATCH else "went bad here")
    return ", ".join(words)


def _caption(damage: DamageMap) -> str:
    caption = f"The tensor '{damage.tensor}' as the kernel left it. Similar rows are drawn as one."
    if (rows := sum(band.rows for band in damage.bands)) < damage.source_rows:
        shown = _rows(damage.bands[0].first_row, rows)
        caption += f" Of its {damage.source_rows:,} rows, this shows {shown}."
    if damage.unit == Columns.VOCABULARY:
        caption += " Columns are sorted by their state, so that no token id can be read off."
    return caption
