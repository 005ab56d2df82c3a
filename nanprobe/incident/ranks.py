"""Merges the ranks' incidents, and tells the origin from its victims.

Ranks never talk to each other about a fault, and hosts share no id. But the ranks of one replica
count the same steps over the same requests, and run their sites in the same order.
"""

import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from operator import attrgetter, itemgetter

from nanprobe.incident import Cause
from nanprobe.incident.record import Record, Repeat
from nanprobe.incident.store import Incident

CLOCK_SKEW_SECONDS = 3600  # keeps apart runs that happen to reuse steps and request ids
_NEIGHBOURS = 8
_SAME_FORWARD_SECONDS = 5  # between the clocks of replicas, which share no step numbers
_SAME_FAULT_SECONDS = 0.5
_PAST_THE_LAYERS = 1 << 30
SECOND_HAND = (Cause.BAD_INPUT, Cause.UNKNOWN)  # a rank that only received a NaN has one of these
_time = attrgetter("time")


@dataclass(eq=False)
class Event:
    """One fault, as all the ranks saw it."""

    origin: Incident
    peers: list[Incident] = field(default_factory=list)  # failed at the same site by themselves
    victims: list[Incident] = field(default_factory=list)
    writer: "Event | None" = None  # the fault that spoilt the KV blocks which this one read
    readers: "list[Event]" = field(default_factory=list, repr=False)

    @property
    def members(self) -> list[Incident]:
        return [self.origin, *self.peers, *self.victims]

    @property
    def last_hit(self) -> datetime:
        """When it last struck. A victim also counts other origins' faults, so it has no say."""
        return max(last_hit(each.record) for each in (self.origin, *self.peers))

    def add(self, incident: Incident) -> None:
        record, first = incident.record, self.origin.record
        was_given_it = record.cause == Cause.BAD_INPUT != first.cause
        is_peer = record.origin.site == first.origin.site and not was_given_it
        (self.peers if is_peer else self.victims).append(incident)


class ExpertFaults:
    """The faults of experts that work for several replicas, which only their time identifies."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._by_site: dict[str, list[tuple[float, Event]]] = defaultdict(list)
        for event in events:
            for record in (each.record for each in (event.origin, *event.peers)):
                if record.feeds:
                    self._by_site[record.feeds] += [(at, event) for at, _ in timed_hits(record)]
        for faults in self._by_site.values():
            faults.sort(key=itemgetter(0))

    def behind(self, record: Record, time: str) -> Event | None:
        """Find the one that spoilt the rows which this record's site got back at that time."""
        faults = self._by_site.get(record.origin.site) if record.cause in SECOND_HAND else None
        with contextlib.suppress(ValueError, OverflowError):
            at = bisect.bisect(faults or [], when := seconds(time), key=itemgetter(0))
            near = [(abs(t - when), event) for t, event in (faults or [])[max(at - 1, 0) : at + 1]]
            gap, event = min(near, key=itemgetter(0))
            return event if gap < _SAME_FORWARD_SECONDS else None
        return None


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
            joined.event.add(incident)
            joined.ranks.add(record.origin.rank)
        else:
            merged.append(Event(incident))
            events = nearby.setdefault((record.step, requests, hour), [])
            bisect.insort(events, _Open(merged[-1], time, {record.origin.rank}), key=_time)
    merged = _across_replicas(
        sorted(_without_late_victims(merged), key=lambda event: _age(event.origin.record))
    )
    _link_readers(merged)
    return merged


def _without_late_victims(events: list[Event]) -> list[Event]:
    """Join a victim's new incident to the origin that counted the same hit as a repeat."""
    if not any(each.origin.record.cause in SECOND_HAND for each in events):
        return events
    repeats: dict[tuple[int, str], list[tuple[str, Record, Event]]] = defaultdict(list)
    kept = []
    for event in sorted(events, key=lambda each: hearsay(each.origin.record)):
        record = event.origin.record
        keys = [(record.step, each.id) for each in record.batch.affected]
        sources = (
            source
            for key in (keys if record.cause in SECOND_HAND else ())
            for time, other, source in repeats.get(key, ())
            if other.origin.rank != record.origin.rank and _gap(time, record) < CLOCK_SKEW_SECONDS
        )
        if source := next(sources, None):
            for member in event.members:
                source.add(member)
            continue
        kept.append(event)
        for repeat in record.repeats.recent:
            for request in repeat.requests:
                repeats[repeat.step, request.id].append((repeat.time, record, event))
    return kept


def hearsay(record: Record) -> tuple[int, int, int, int, int]:
    """Sort the incidents that saw one hit, perhaps as a repeat, by nearness to its origin."""
    origin = record.origin
    doubt = {Cause.UNKNOWN.value: 1, Cause.BAD_INPUT.value: 2}.get(record.cause, 0)
    layer = _PAST_THE_LAYERS if origin.layer is None else origin.layer
    return doubt, origin.stage, layer, origin.order, origin.rank


def _gap(time: str, record: Record) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        return abs(seconds(time) - seconds(record.time))
    return math.inf


def _across_replicas(events: list[Event]) -> list[Event]:
    """Join the replicas that one fault of the shared experts reached."""
    latest: dict[str, Event] = {}
    kept = []
    for event in events:
        record = event.origin.record
        first = latest.get(record.feeds or "")
        if first and _is_same_fault(first, record):
            for member in event.members:
                first.add(member)
            continue
        kept.append(event)
        if record.feeds:
            latest[record.feeds] = event
    if not latest:
        return kept
    faults, result = ExpertFaults(kept), []
    for event in kept:
        if source := faults.behind(event.origin.record, event.origin.record.time):
            source.victims += event.members
        else:
            result.append(event)
    return result


def _is_same_fault(event: Event, record: Record) -> bool:
    is_near = seconds(record.time) - seconds(event.origin.record.time) < _SAME_FAULT_SECONDS
    return is_near and all(each.record.origin.rank != record.origin.rank for each in event.members)


def _link_readers(events: list[Event]) -> None:
    owners = {each.record.id: event for event in events for each in event.members}
    for event in events:
        writer = owners.get(event.origin.record.written_by or "")
        # A writer is never a reader itself, so links from a stranger's file make no loop.
        if writer and not writer.origin.record.written_by:
            event.writer = writer
            writer.readers.append(event)


def timed_hits(record: Record) -> list[tuple[float, Repeat]]:
    """Pair a record's hits with their times, leaving out any whose time cannot be read."""
    found = []
    for hit in record.hits:
        with contextlib.suppress(ValueError, OverflowError):
            found.append((seconds(hit.time), hit))
    return found


def seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def last_hit(record: Record) -> datetime:
    return in_utc(max(time for time, _ in timed_hits(record)))


def in_utc(seconds: float) -> datetime:
    # A time in a stranger's record may be in the year 1 or 9999 of another zone.
    return datetime.fromtimestamp(0, UTC) + timedelta(seconds=min(max(seconds, 0), 2e11))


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


def latest(events: Sequence[Event]) -> Event:
    """Pick the event that struck last. A minimised copy has the time of its original, and loses."""
    return max(events, key=lambda each: (each.last_hit, each.origin.record.is_served_fault))


def _triviality(record: Record) -> tuple[bool, bool]:
    return not record.is_served_fault, record.by_request


def _execution_order(record: Record) -> tuple[int, int, bool, int]:
    """Sort by when a site ran. At one site, a rank that knows the cause comes first."""
    origin = record.origin
    return origin.stage, origin.order, record.cause in SECOND_HAND, origin.rank


def _age(record: Record) -> tuple[float, int, tuple[int, int, bool, int]]:
    return seconds(record.time), record.step, _execution_order(record)


def _follows(record: Record, time: float, other: _Open) -> bool:
    return (
        record.origin.rank not in other.ranks
        and abs(time - other.time) < CLOCK_SKEW_SECONDS
        and not set(record.batch.affected).isdisjoint(other.event.origin.record.batch.affected)
    )
