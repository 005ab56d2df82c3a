"""Merges the ranks' incidents, and tells the origin from its victims.

Ranks never talk to each other about a fault, and hosts share no id. But the ranks of one replica
count the same steps over the same requests, and run their sites in the same order.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from nanprobe.incident.record import Record
from nanprobe.incident.store import Incident

_CLOCK_SKEW_SECONDS = 3600  # keeps apart runs that happen to reuse steps and request ids


@dataclass
class Event:
    """One fault, as all the ranks saw it."""

    origin: Incident
    peers: list[Incident] = field(default_factory=list)  # failed at the same site by themselves
    victims: list[Incident] = field(default_factory=list)

    @property
    def members(self) -> list[Incident]:
        return [self.origin, *self.peers, *self.victims]


def merge_ranks(incidents: Iterable[Incident]) -> list[Event]:
    """Oldest first. An incident that was copied twice counts once."""
    # Of two copies, the one with its snapshot comes later and wins.
    copies = sorted(incidents, key=lambda each: each.snapshot_path is not None)
    unique = {each.record.id: each for each in copies}
    by_step: dict[tuple[int, tuple[str, ...]], list[Event]] = {}
    for incident in sorted(unique.values(), key=lambda each: _execution_order(each.record)):
        record = incident.record
        requests = tuple(request.id for request in record.batch.requests)
        events = by_step.setdefault((record.step, requests), [])
        event = next((each for each in events if _follows(record, each)), None)
        if event is None:
            events.append(Event(incident))
        elif record.origin.site == event.origin.record.origin.site:
            event.peers.append(incident)
        else:
            event.victims.append(incident)
    merged = [event for events in by_step.values() for event in events]
    return sorted(merged, key=lambda event: _age(event.origin.record))


def _execution_order(record: Record) -> tuple[int, int, bool, int]:
    """At one site, a rank that knows the cause goes before those that only saw the effect."""
    origin = record.origin
    return origin.stage, origin.order, record.cause in ("bad_input", "unknown"), origin.rank


def _age(record: Record) -> tuple[float, int, tuple[int, int, bool, int]]:
    return _seconds(record), record.step, _execution_order(record)


def _follows(record: Record, event: Event) -> bool:
    first = event.origin.record
    return (
        all(record.origin.rank != each.record.origin.rank for each in event.members)
        and not set(record.batch.affected).isdisjoint(first.batch.affected)
        and abs(_seconds(record) - _seconds(first)) < _CLOCK_SKEW_SECONDS
    )


def _seconds(record: Record) -> float:
    return datetime.fromisoformat(record.time).timestamp()
