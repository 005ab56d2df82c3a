"""Merges the ranks' incidents, and tells the origin from its victims.

Ranks never talk to each other about a fault, and hosts share no id. But the ranks of one replica
count the same steps over the same requests, and run their sites in the same order.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter

from nanprobe.incident import Cause
from nanprobe.incident.record import Record
from nanprobe.incident.store import Incident

CLOCK_SKEW_SECONDS = 3600  # keeps apart runs that happen to reuse steps and request ids
_NEIGHBOURS = 8
_time = attrgetter("time")


@dataclass
class Event:
    """One fault, as all the ranks saw it."""

    origin: Incident
    peers: list[Incident] = field(default_factory=list)  # failed at the same site by themselves
    victims: list[Incident] = field(default_factory=list)

    @property
    def members(self) -> list[Incident]:
        return [self.origin, *self.peers, *self.victims]


@dataclass
class _Open:
    """An event that more ranks may join."""

    event: Event
    time: float
    ranks: set[int]


def merge_ranks(incidents: Iterable[Incident]) -> list[Event]:
    """Group incidents into events, oldest first. An incident that was copied twice counts once."""
    # Of two copies, the one with its snapshot comes later and wins.
    copies = sorted(incidents, key=lambda each: each.snapshot_path is not None)
    unique = {each.record.id: each for each in copies}
    merged: list[Event] = []
    nearby: dict[tuple[int, tuple[str, ...], int], list[_Open]] = {}
    for incident in sorted(unique.values(), key=lambda each: _execution_order(each.record)):
        record = incident.record
        requests = tuple(request.id for request in record.batch.requests)
        time = seconds(record.time)
        hour = int(time // CLOCK_SKEW_SECONDS)
        lists = (nearby.get((record.step, requests, hour + near), []) for near in (-1, 0, 1))
        if joined := _closest(record, time, lists):
            event = joined.event
            is_peer = record.origin.site == event.origin.record.origin.site
            (event.peers if is_peer else event.victims).append(incident)
            joined.ranks.add(record.origin.rank)
        else:
            merged.append(Event(incident))
            events = nearby.setdefault((record.step, requests, hour), [])
            bisect.insort(events, _Open(merged[-1], time, {record.origin.rank}), key=_time)
    return sorted(merged, key=lambda event: _age(event.origin.record))


def seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def _closest(record: Record, time: float, lists: Iterable[list[_Open]]) -> _Open | None:
    """Find the event nearest in time. A looping test leaves thousands with one step and id."""
    candidates = []
    for events in lists:
        at = bisect.bisect(events, time, key=_time)
        candidates += events[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
    candidates.sort(key=lambda event: abs(event.time - time))
    return next((event for event in candidates if _follows(record, time, event)), None)


def earliest(events: Sequence[Event]) -> Event:
    """Pick the first of these events. The server's faults go before a client's, and captures."""
    return min(events, key=lambda each: _triviality(each.origin.record))


def _triviality(record: Record) -> tuple[bool, bool]:
    return not record.is_served_fault, record.by_request


def _execution_order(record: Record) -> tuple[int, int, bool, int]:
    """Sort by when a site ran. At one site, a rank that knows the cause comes first."""
    origin = record.origin
    return origin.stage, origin.order, record.cause in (Cause.BAD_INPUT, Cause.UNKNOWN), origin.rank


def _age(record: Record) -> tuple[float, int, tuple[int, int, bool, int]]:
    return seconds(record.time), record.step, _execution_order(record)


def _follows(record: Record, time: float, other: _Open) -> bool:
    return (
        record.origin.rank not in other.ranks
        and abs(time - other.time) < CLOCK_SKEW_SECONDS
        and not set(record.batch.affected).isdisjoint(other.event.origin.record.batch.affected)
    )
