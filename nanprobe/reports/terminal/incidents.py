"""What `show` and `list` print, as text and as JSON."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from nanprobe.engines.profile import Words, words_of
from nanprobe.incident import SnapshotState
from nanprobe.incident.ranks import Event
from nanprobe.incident.record import Record
from nanprobe.incident.store import Incident
from nanprobe.operations import kind_named
from nanprobe.operations.summary import describe_containment, kv_lengths, summarize
from nanprobe.reports import terminal
from nanprobe.reports.batch import describe_batch, request_columns
from nanprobe.text import counted, listed

_OTHER_REQUESTS = 8
_AFFECTED_REQUESTS = 32
_UNWATCHED = 6


def print_event(event: Event) -> None:
    record = event.origin.record
    terminal.line(summarize(record), "bold")
    terminal.facts(_event_facts(event))
    terminal.section("Evidence", record.evidence)
    _requests(record)
    terminal.section("Keys in each context chunk", _chunks(record))
    gaps = [f"{each.site}: {each.reason}" for each in record.unwatched]
    more = [f"and {len(gaps) - _UNWATCHED} more"] if len(gaps) > _UNWATCHED else []
    terminal.section("Not watched", gaps[:_UNWATCHED] + more)
    terminal.line()
    if event.writer:
        terminal.line(f"Next: nanprobe show {shlex.quote(str(event.writer.origin.path))}")
    elif event.origin.snapshot_path:
        terminal.line(f"Next: nanprobe replay {shlex.quote(str(event.origin.snapshot_path))}")
    terminal.line(f"To file it: nanprobe report {shlex.quote(str(event.origin.path))} -o report.md")


def print_events(events: Sequence[Event]) -> None:
    words = words_of(*(event.origin.record.environment for event in events))
    rows = [_row(event, words) for event in events]
    terminal.table(list(rows[0]), (list(row.values()) for row in rows))


def _row(event: Event, words: Words) -> dict[str, object]:
    record = event.origin.record
    origin, others = record.origin, len(event.members) - 1
    row: dict[str, object] = {"incident": record.id, "cause": record.cause}
    if words.is_server:
        row["layer"] = "-" if origin.layer is None else origin.layer
        row |= {"kind": origin.kind, words.backend: origin.backend}
        row["rank"] = f"{origin.rank} and {counted(others, 'other')}" if others else origin.rank
    else:
        row |= {"site": origin.site, words.backend: origin.backend}
    return row | {words.length: kv_lengths(record) or "-", "repeats": record.repeats.count}


def _event_facts(event: Event) -> Iterator[tuple[str, object]]:
    record = event.origin.record
    origin, words = record.origin, words_of(record.environment)
    yield "cause", record.cause
    yield "site", origin.site
    yield words.backend, origin.backend
    if words.is_server:
        yield "rank", origin.rank
    if origin.model != "target":
        yield "model", f"{origin.model}; the target verifies its tokens, so replies should be sound"
    for label, others in (("also on", event.peers), ("victim", event.victims)):
        for other in (each.record for each in others):
            yield label, f"rank {other.origin.rank} at {other.origin.site} ({other.cause})"
    yield "last clean", record.last_clean_site or "none"
    yield words.step, f"{record.step}, at {record.time}"
    yield "batch", describe_batch(record)
    if (repeats := record.repeats).recent:
        unexamined = f" ({repeats.unexamined} by site alone)" if repeats.unexamined else ""
        yield "repeats", f"{repeats.count}{unexamined}, the last at {repeats.recent[-1].time}"
    if record.contained:
        yield "contained", describe_containment(record.contained)
    for link in record.links:
        yield link.relation.replace("_", " "), link.incident
    if event.writer:
        yield "the writer", summarize(event.writer.origin.record)
    if event.readers:
        yield "read by", listed([each.origin.record.id for each in event.readers], 3)
    state = record.snapshot.state
    if state in (SnapshotState.COMPLETE, SnapshotState.PARTIAL) and not event.origin.snapshot_path:
        state = "missing from this copy"
    yield (
        "snapshot",
        " ".join([state + ("." if record.snapshot.notes else ""), *record.snapshot.notes]),
    )
    yield "incident", event.origin.path


def _requests(record: Record) -> None:
    requests = record.batch.requests
    others = [each for each in requests if not each.affected]
    shown = record.batch.affected[:_AFFECTED_REQUESTS] + others[:_OTHER_REQUESTS]
    if not requests:
        return
    terminal.line()
    columns = request_columns(record)
    terminal.table(
        (words_of(record.environment).request, *columns),
        [(each.id, *(cell(each) for cell in columns.values())) for each in shown],
    )
    if hidden := len(requests) - len(shown):
        terminal.line(f"and {hidden} more; --json lists them all")


def _chunks(record: Record) -> list[str]:
    """Describe the context chunks of the requests that were hit."""
    chunks = record.batch.context_chunks
    if not chunks or not kind_named(record.origin.kind).has_context_chunks:
        return []
    return [
        f"{request.id}: {', '.join(str(chunk.get(request.id, 0)) for chunk in chunks)}"
        for request in record.batch.affected[:_AFFECTED_REQUESTS]
    ]


def event_object(event: Event) -> dict[str, Any]:
    return {
        "summary": summarize(event.origin.record),
        "path": str(event.origin.path),
        **asdict(event.origin.record),
        "peers": [_brief(each) for each in event.peers],
        "victims": [_brief(each) for each in event.victims],
        "writer": _brief(event.writer.origin) if event.writer else None,
        "readers": [_brief(each.origin) for each in event.readers],
    }


def _brief(incident: Incident) -> dict[str, Any]:
    record = incident.record
    return asdict(record.origin) | {
        "id": record.id,
        "cause": record.cause,
        "path": str(incident.path),
    }
