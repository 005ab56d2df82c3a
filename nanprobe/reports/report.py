"""Gathers all that a report may show. Nothing gets past here without being redacted."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from nanprobe.incident.bundle import BUNDLE_VERSION, read_versioned
from nanprobe.incident.decoding import decode
from nanprobe.incident.ranks import Event
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.incident.snapshot_file import read_snapshot
from nanprobe.incident.store import Incident
from nanprobe.incident.streams import open_anywhere
from nanprobe.incident.timeline import Timeline, read_timeline
from nanprobe.numerics.formats import dtype_name
from nanprobe.operations import operation_of
from nanprobe.replay import replay
from nanprobe.reports.analysis import Analysis, Operand, Replayed
from nanprobe.reports.damage import damage_maps
from nanprobe.reports.redaction import Redactor
from nanprobe.reports.reproducer import Reproducer, find_reproducer

Progress = Callable[[int, int | None], None]
_READERS = 8


@dataclass(frozen=True)
class Rank:
    role: str  # origin, peer, victim or reader
    record: Record
    timeline: Timeline | None


@dataclass(frozen=True)
class Report:
    ranks: list[Rank]  # the origin first
    analysis: Analysis | None
    snapshot: Snapshot | None = None  # the origin's, only if its tensors are to be shared
    readers: list[Rank] = field(default_factory=list)  # of the KV blocks that this fault spoilt
    reproducer: Reproducer = field(default_factory=Reproducer)

    @property
    def record(self) -> Record:
        return self.ranks[0].record

    @property
    def timeline(self) -> Timeline | None:
        return self.ranks[0].timeline


def gather(
    event: Event, replaying: Progress | None, *, every_timeline: bool = False, tensors: bool = False
) -> Report:
    """Collect and redact a report's data. It replays only if given `replaying` for progress."""
    readers = [each.origin for each in event.readers[:_READERS]]
    origin, members = event.origin, [*event.members, *readers]
    timelines = [
        read_timeline(each.timeline_path)
        if each.timeline_path and (every_timeline or each is origin)
        else None
        for each in members
    ]
    sites = timelines[0].sites["name"].tolist() if timelines[0] else []
    redactor = Redactor((each.record for each in members), sites)
    roles = ["origin", *["peer"] * len(event.peers), *["victim"] * len(event.victims)]
    roles += ["reader"] * len(readers)
    everyone = [
        Rank(role, redactor.record(each.record), timeline and _redacted(timeline, redactor))
        for role, each, timeline in zip(roles, members, timelines, strict=True)
    ]
    ranks, read = everyone[: len(event.members)], everyone[len(event.members) :]
    snapshot = read_snapshot(origin.snapshot_path) if origin.snapshot_path else None
    analysis = redactor.value(_analyse(origin, snapshot, replaying))
    reproducer = _reproducer(ranks[0].record, snapshot, analysis, replaying)
    if not (tensors and snapshot):
        return Report(ranks, analysis, None, read, reproducer)
    hooks = operation_of(snapshot).replay
    if hooks.redact:
        snapshot = hooks.redact(snapshot)
        ranks[0] = replace(ranks[0], record=with_note(ranks[0].record, hooks.redaction_note))
    words = {key: redactor.value(getattr(snapshot, key)) for key in ("scalars", "omitted")}
    return Report(ranks, analysis, replace(snapshot, **words), read, reproducer)


def _reproducer(
    record: Record, snapshot: Snapshot | None, analysis: Analysis | None, show: Progress | None
) -> Reproducer:
    if snapshot is None:
        return Reproducer()
    fails = analysis and analysis.replay and analysis.replay.native == "reproduced"
    on_trial = (lambda trials: show(trials, None)) if show and fails else None
    return find_reproducer(record, snapshot, on_trial)


def with_note(record: Record, note: str) -> Record:
    """Add a note to a record's snapshot, unless an earlier bundling already has."""
    notes = [each for each in record.snapshot.notes if each != note]
    return replace(record, snapshot=replace(record.snapshot, notes=[*notes, note]))


def _analyse(
    incident: Incident, snapshot: Snapshot | None, replaying: Progress | None
) -> Analysis | None:
    kept = None
    if incident.analysis_path:
        with open_anywhere(incident.analysis_path) as stream:
            kept = read_versioned(Analysis, stream)
    if snapshot is None:
        return kept
    result = kept.replay if kept else None
    if replaying:
        fresh = decode(Replayed, asdict(replay(incident.record, snapshot, replaying)), "The replay")
        # The bundle may have been made where the kernel could run.
        if not result or result.native == "unavailable" or fresh.native != "unavailable":
            result = fresh
    operands = [
        Operand(name, s.role, dtype_name(t.dtype), list(t.shape), list(t.stride()), s.source)
        for name, s, t in ((name, s, s.tensor) for name, s in snapshot.tensors.items())
    ]
    scalars = {k: v for k, v in snapshot.scalars.items() if isinstance(v, str | int | float)}
    maps = damage_maps(incident.record, snapshot)
    operation, omitted = snapshot.operation, snapshot.omitted
    return Analysis(BUNDLE_VERSION, operation, operands, scalars, omitted, maps, result)


def _redacted(timeline: Timeline, redactor: Redactor) -> Timeline:
    tables = {}
    for group, table in vars(timeline).items():
        tables[group] = dict(table)
        for name, column in table.items():
            if column.dtype.kind == "U":
                clean = redactor.message if name == "detail" else redactor.text
                tables[group][name] = np.array([clean(text) for text in column.tolist()], str)
    return Timeline(**tables)
