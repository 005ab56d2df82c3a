"""What `show` and `list` print, as text and as JSON."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from nanprobe.engines.profile import Words, words_of
from nanprobe.incident import SnapshotState
from nanprobe.incident.ranks import Event, in_utc, last_hit, seconds
from nanprobe.incident.record import WRITTEN_BY, Record
from nanprobe.incident.store import Incident
from nanprobe.operations import kind_named
from nanprobe.operations.summary import describe_containment, kv_lengths, summarize, wording_of
from nanprobe.reports import terminal
from nanprobe.reports.batch import describe_batch, request_columns
from nanprobe.reports.mitigation import mitigation_of
from nanprobe.text import counted, listed, numbered

_OTHER_REQUESTS = 8
_AFFECTED_REQUESTS = 32
_UNWATCHED = 6
_SNAPSHOTS: dict[str, str] = {
    SnapshotState.COMPLETE: "complete: the call's operands are saved",
    SnapshotState.PARTIAL: "partial: some of the call's operands are saved",
    SnapshotState.NONE: "none: the call's operands are not saved",
    SnapshotState.PENDING: "pending: the call's operands are still being written",
}


def print_event(event: Event) -> None:
    record = event.origin.record
    terminal.line(summarize(record), "bold")
    terminal.facts(_event_facts(event))
    terminal.section("Evidence (a row is an index of a tensor's first axis)", record.evidence)
    _requests(record)
    terminal.section(
        "Keys in each chunk of the cached prefix, for each request that was hit", _chunks(record)
    )
    gaps = [f"{each.site}: {each.reason}" for each in record.unwatched]
    more = [f"and {len(gaps) - _UNWATCHED} more"] if len(gaps) > _UNWATCHED else []
    terminal.section(
        "Not watched, so an earlier fault could have hidden there", gaps[:_UNWATCHED] + more
    )
    terminal.line()
    if event.writer:
        terminal.line(f"Next: nanprobe show {shlex.quote(str(event.writer.origin.path))}")
    elif event.origin.snapshot_path:
        terminal.line(f"Next: nanprobe replay {shlex.quote(str(event.origin.snapshot_path))}")
    terminal.line(f"To file it: nanprobe report {shlex.quote(str(event.origin.path))} -o issue.md")
    terminal.section("Until it is fixed", mitigation_of(event))


def print_events(events: Sequence[Event]) -> None:
    words = words_of(*(event.origin.record.environment for event in events))
    rows = [_row(event, words) for event in events]
    terminal.table(list(rows[0]), (list(row.values()) for row in rows))


def _row(event: Event, words: Words) -> dict[str, object]:
    record = event.origin.record
    origin, others = record.origin, [each.record.origin.rank for each in event.members[1:]]
    row: dict[str, object] = {"incident": record.id, "cause": record.cause}
    if words.is_server:
        row["layer"] = "-" if origin.layer is None else origin.layer
        row |= {"kind": origin.kind, words.backend: origin.backend}
        row["rank"] = f"{origin.rank}, also {numbered('rank', others)}" if others else origin.rank
    else:
        row |= {"site": origin.site, words.backend: origin.backend}
    row |= {words.length: kv_lengths(record) or "-", "repeats": f"{record.repeats.count:,}"}
    return row | {"last struck": readable_time(event.last_hit)}


def readable_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _event_facts(event: Event) -> Iterator[tuple[str, object]]:
    record = event.origin.record
    origin, words = record.origin, words_of(record.environment)
    yield "cause", ". ".join(filter(None, (record.cause, wording_of(record).meaning)))
    yield "site", origin.site
    yield words.backend, origin.backend
    if words.is_server:
        yield "rank", origin.rank
    if origin.model != "target":
        yield "model", f"{origin.model}; the target verifies its tokens, so replies should be sound"
    for label, others in (("also on", event.peers), ("spread to", event.victims)):
        for other in (each.record for each in others):
            yield label, f"rank {other.origin.rank} at {other.origin.site} (cause {other.cause})"
    clean = record.last_clean_site
    yield (
        "last clean",
        f"{clean}, the last site seen to be finite"
        if clean
        else "none: no site was seen to be finite before it",
    )
    yield "when", f"{words.step} {record.step:,}, at {readable_time(in_utc(seconds(record.time)))}"
    yield "batch", describe_batch(record)
    if record.repeats.count:
        yield "repeats", _repeats(record)
    if record.contained:
        yield "contained", describe_containment(record.contained)
    for link in record.links:
        if link.relation == WRITTEN_BY:
            yield "spoilt by", f"the incident {link.incident}, which wrote those KV blocks"
        else:
            yield link.relation.replace("_", " "), link.incident
    if event.writer:
        yield "that fault", summarize(event.writer.origin.record)
    if event.readers:
        readers = listed([each.origin.record.id for each in event.readers], 3)
        yield "led to", f"{readers}, in which later requests read its NaN from the KV cache"
    yield "snapshot", _snapshot(event.origin)
    yield "incident", event.origin.path


def _repeats(record: Record) -> str:
    count, unexamined = record.repeats.count, record.repeats.unexamined
    steps = counted(count, f"later {words_of(record.environment).step}")
    text = f"{steps} failed at the same site, the last at {readable_time(last_hit(record))}"
    if unexamined:
        text += f". The operands of {unexamined:,} were not saved, so the cause there may differ."
    return text


def _snapshot(incident: Incident) -> str:
    status = incident.record.snapshot
    text = _SNAPSHOTS.get(status.state, status.state)
    if (
        status.state in (SnapshotState.COMPLETE, SnapshotState.PARTIAL)
        and not incident.snapshot_path
    ):
        text = "missing from this copy"
    return ". ".join(filter(None, (text, " ".join(status.notes))))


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
        "last_hit": event.last_hit.isoformat(timespec="milliseconds"),
        "mitigation": mitigation_of(event),
    }


def _brief(incident: Incident) -> dict[str, Any]:
    record = incident.record
    return asdict(record.origin) | {
        "id": record.id,
        "cause": record.cause,
        "path": str(incident.path),
    }
