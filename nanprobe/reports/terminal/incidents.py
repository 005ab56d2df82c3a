"""What `show` and `list` print, as text and as JSON."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from nanprobe.incident import SnapshotState
from nanprobe.incident.ranks import Event
from nanprobe.incident.record import Record
from nanprobe.incident.store import Incident
from nanprobe.operations import kind_named
from nanprobe.operations.summary import describe_containment, kv_lengths, summarize
from nanprobe.reports import terminal
from nanprobe.text import listed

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
    rows = []
    for event in events:
        record = event.origin.record
        site = record.origin
        ranks = f"{site.rank}" + (f" (+{len(event.members) - 1})" if event.members[1:] else "")
        layer = "-" if site.layer is None else site.layer
        shape = kv_lengths(record), record.repeats.count
        rows.append((record.id, record.cause, layer, site.kind, site.backend, ranks, *shape))
    terminal.table(
        ("incident", "cause", "layer", "kind", "backend", "rank", "KV length", "repeats"), rows
    )


def _event_facts(event: Event) -> Iterator[tuple[str, object]]:
    record = event.origin.record
    origin, batch = record.origin, record.batch
    yield "cause", record.cause
    yield "site", origin.site
    yield "backend", origin.backend
    yield "rank", origin.rank
    if origin.model != "target":
        yield "model", f"{origin.model}; the target verifies its tokens, so replies should be sound"
    for label, others in (("also on", event.peers), ("victim", event.victims)):
        for other in (each.record for each in others):
            yield label, f"rank {other.origin.rank} at {other.origin.site} ({other.cause})"
    yield "last clean", record.last_clean_site or "none"
    yield "step", f"{record.step}, at {record.time}"
    graph = "no graph" if batch.graph_mode == "none" else f"{batch.graph_mode} graph"
    yield "tokens", f"{batch.tokens} real, {batch.padded_tokens} with padding; {graph}"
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
    terminal.table(
        ("request", "phase", "query length", "KV length", "hit"),
        [(r.id, r.phase, r.query_len, r.kv_len, "yes" if r.affected else "no") for r in shown],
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
