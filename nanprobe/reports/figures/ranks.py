"""The order of hits across ranks: a lane for each, which is clean up to its first bad site."""

from collections.abc import Sequence

from nanprobe.incident import Cause
from nanprobe.incident.record import Record
from nanprobe.reports.figures import WIDTH, Canvas, Figure, origin_label
from nanprobe.reports.report import Rank

_LEFT, _FIRST, _LAST, _RIGHT = 76, 210, 500, 590
_TOP = 30
_LANES = 64
_HEADING = 130  # the room that a column's heading needs
_ROLES = {"origin": "Origin", "peer": "Peer, which failed there too", "victim": "Victim"}


def ranks_figure(ranks: Sequence[Rank]) -> Figure:
    by_number = {rank.record.origin.rank: rank for rank in ranks[:_LANES]}
    silent = [number for number in _replica(ranks[0].record) if number not in by_number]
    lanes = sorted([*by_number, *silent[: _LANES - len(by_number)]])
    height = 28 if len(lanes) <= 8 else 18
    bottom = _TOP + len(lanes) * height
    canvas = Canvas(bottom + 4, "The order in which the ranks were hit")
    moments = sorted({_moment(rank.record) for rank in by_number.values()})
    pitch = (_LAST - _FIRST) / max(len(moments) - 1, 2)
    places = {moment: _FIRST + at * pitch for at, moment in enumerate(moments)}
    for stage, order in moments[:: int(-(-_HEADING // pitch))]:
        x, prefix = places[stage, order], (f"stage {stage}, " if moments[-1][0] > 0 else "")
        canvas.line("grid", x, _TOP - 6, x, bottom)
        canvas.text("muted middle", x, 10, f"{prefix}launch {order}", _HEADING + 14)
    is_capture = ranks[0].record.cause == Cause.MANUAL
    for lane, number in enumerate(lanes):
        y, rank = _TOP + (lane + 0.5) * height, by_number.get(number)
        style = "strong" if rank is ranks[0] else "muted"
        canvas.text(f"{style} end", _LEFT - 8, y, f"rank {number}", _LEFT - 8)
        if rank is None:
            canvas.line("grid dashed", _LEFT, y, _RIGHT, y)
            canvas.text("muted", _RIGHT + 12, y, "no record in this copy")
            continue
        x, record = places[_moment(rank.record)], rank.record
        canvas.line("lane", _LEFT, y, x, y)
        canvas.line("lane" if is_capture else "lane spoilt", x, y, _RIGHT, y)
        canvas.dot(rank.role, x, y, 7 if rank is ranks[0] else 5.5)
        label = f"{origin_label(record.origin)}: {record.cause}"
        canvas.text(style, _RIGHT + 12, y, label, WIDTH - _RIGHT - 12)
    roles = {rank.role for rank in ranks}
    legend = [(f"{role} round", label) for role, label in _ROLES.items() if role in roles]
    if is_capture:
        return Figure("Where in the step each rank's snapshot was taken.", canvas.markup())
    return Figure(_caption(len(ranks), len(silent)), canvas.markup(), legend)


def _moment(record: Record) -> tuple[int, int]:
    return record.origin.stage, record.origin.order


def _replica(record: Record) -> range:
    """List the ranks that ran this step together."""
    parallel = record.environment.get("parallel")
    size = parallel.get("world_size") if isinstance(parallel, dict) else None
    if type(size) is not int or not 1 <= size <= 4096:
        return range(0)
    first = record.origin.rank // size * size
    return range(first, first + size)


def _caption(recorded: int, silent: int) -> str:
    if recorded == 1 and not silent:
        return "The record knows of no other rank in this step."
    caption = "Ranks run the same sites in the same order, so no clocks are compared."
    if silent:
        caption += (
            " A rank with no record saw nothing, or wrote to another host's folder."
            " If it did, the origin may be there."
        )
    return caption + (f" The first {_LANES} ranks are drawn." if recorded + silent > _LANES else "")
