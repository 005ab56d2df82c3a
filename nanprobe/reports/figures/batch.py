"""The batch's KV lengths, a column for each request."""

from nanprobe.engines.profile import words_of
from nanprobe.incident.record import Record, Request
from nanprobe.reports.figures import CHARACTER, WIDTH, Canvas, Figure, stride

_LEFT, _RIGHT = 76, WIDTH - 30
_TOP, _BOTTOM = 34, 194
_WIDEST = 72
_THINNEST = 3  # of a request that was hit


def batch_figure(record: Record) -> Figure:
    words = words_of(record.environment)
    if not (requests := record.batch.requests):
        return Figure(f"The {words.step} had no {words.request}.")
    canvas = Canvas(_BOTTOM + 28, f"The {words.length} of each {words.request}")
    longest = max(1, *(request.kv_len for request in requests))
    tick = stride(longest / 4, 1)
    top = -(-longest // tick) * tick
    for length in range(0, top + 1, tick):
        y = _y(length, top)
        canvas.line("grid", _LEFT, y, _RIGHT, y)
        canvas.text("muted end", _LEFT - 8, y, f"{length:,}", _LEFT - 8)
    pitch = min((_RIGHT - _LEFT) / len(requests), 2 * _WIDEST)
    start = (_LEFT + _RIGHT - pitch * (len(requests) - 1)) / 2
    # Those that were hit come last, so that no neighbour hides one.
    by_hit = sorted(enumerate(requests), key=lambda item: item[1].affected)
    for place, request in by_hit:
        _draw_column(canvas, request, start + place * pitch, min(pitch * 0.78, _WIDEST), top)
    room = (len(f"{longest:,}") + 1) * CHARACTER
    labelled: list[float] = []
    for place, request in reversed(by_hit):
        x = start + place * pitch
        if (request.affected or pitch >= room) and all(abs(x - at) >= room for at in labelled):
            labelled.append(x)
            # In a crowd it stands clear of the other columns, on a dashed line.
            y = _y(request.kv_len, top) if pitch >= room else _TOP - 6
            canvas.line("dashed", x, y, x, _y(request.kv_len, top))
            style = "strong middle" if request.affected else "muted middle"
            canvas.text(style, x, y - 10, f"{request.kv_len:,}")
    for place in range(0, len(requests), stride(48, pitch)):
        label = f"{place}, {requests[place].phase}" if pitch >= 90 and words.is_server else place
        canvas.text("muted middle", start + place * pitch, _BOTTOM + 14, label, max(pitch, 56))
    return Figure(
        f"Each {words.request}'s {words.length}, by its place in the batch. The solid part of a "
        f"column is this {words.step}'s tokens, and the pale part was cached.",
        canvas.markup(),
        [("hit", "Hit"), ("spared", "Not hit")] if record.batch.affected else [],
    )


def _draw_column(canvas: Canvas, request: Request, x: float, width: float, top: int) -> None:
    style, width = ("hit", max(width, _THINNEST)) if request.affected else ("spared", width)
    head = min(_y(request.kv_len, top), _BOTTOM - 2)
    cached = min(max(_y(request.kv_len - request.query_len, top), head + 2), _BOTTOM)
    canvas.box(f"{style} some", x - width / 2, cached, width, _BOTTOM - cached)
    canvas.box(style, x - width / 2, head, width, cached - head)


def _y(length: int, top: int) -> float:
    return _BOTTOM - min(max(length, 0), top) / top * (_BOTTOM - _TOP)
