"""The steps in which a group's fault struck, and which of them are separate evidence."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nanprobe.incident.record import Record, Request
from nanprobe.triage.patterns.fleet import Life, served, uptime_at, worker_of
from nanprobe.triage.ranks import CLOCK_SKEW_SECONDS, Event, seconds

_BURST_SECONDS = 60


class Hit(NamedTuple):
    """One step, however many requests and ranks it spoilt."""

    record: Record
    lives: list[Life]  # the origin's worker, then those that failed at the same site by themselves
    step: int
    time: float
    uptime: float | None
    batch_size: int  # 0 if unknown
    requests: list[Request]
    victims: Sequence[Life] = ()
    in_storm: bool = False  # a repeat on a worker that has served next to nothing healthy since

    @property
    def life(self) -> Life:
        return self.lives[0]


def hits_of(events: Iterable[Event], fleet: dict[str, Life]) -> list[Hit]:
    """Oldest first. A step that several ranks counted is one hit."""
    hits = sorted((hit for event in events for hit in _hits(event, fleet)), key=lambda h: h.time)
    kept: list[Hit] = []
    latest: dict[tuple[int, tuple[str, ...]], Hit] = {}
    for hit in hits:
        key = hit.step, tuple(request.id for request in hit.requests)
        twin = latest.get(key)
        if twin and hit.requests and _is_other_rank(hit, twin):
            twin.lives.append(hit.life)
        else:
            kept.append(hit)
            latest[key] = hit
    return kept


def of_new_requests(hits: Iterable[Hit]) -> Iterator[Hit]:
    """A request that was hit once is likely to be hit at each later step."""
    lengths: dict[tuple[str, str], int] = {}
    for hit in hits:
        if not all(_goes_on(each, lengths.get((hit.life.id, each.id))) for each in hit.requests):
            yield hit
        lengths |= {(hit.life.id, request.id): request.kv_len for request in hit.requests}


def one_per_burst(hits: Iterable[Hit]) -> Iterator[Hit]:
    """Neighbouring steps hold nearly the same batch."""
    last: dict[str, float] = {}
    for hit in hits:
        if hit.life.id not in last or hit.time - last[hit.life.id] >= _BURST_SECONDS:
            last[hit.life.id] = hit.time
            yield hit


def is_storm(record: Record, life: Life) -> bool:
    return life.served - served(record.exposure) < record.repeats.count


def _hits(event: Event, fleet: dict[str, Life]) -> Iterator[Hit]:
    record = event.origin.record
    lives = [fleet[worker_of(each.record)] for each in (event.origin, *event.peers)]
    time, uptime, batch = seconds(record.time), uptime_at(record), record.batch
    victims = [fleet[worker_of(each.record)] for each in event.victims]
    size = len(batch.requests)
    yield Hit(record, list(lives), record.step, time, uptime, size, batch.affected, victims)
    in_storm = bool(record.repeats.recent) and is_storm(record, lives[0])
    for repeat in record.repeats.recent:
        with contextlib.suppress(ValueError, OverflowError):  # a time that cannot be read
            later = seconds(repeat.time)
            age = None if uptime is None else max(uptime + later - time, 0)
            size, requests = repeat.batch_size, repeat.requests
            yield Hit(record, list(lives), repeat.step, later, age, size, requests, (), in_storm)


def _goes_on(request: Request, last_length: int | None) -> bool:
    """`attach` reuses its ids, so a request is the same only if it has grown on a cache."""
    return last_length is not None and request.kv_len > max(last_length, request.query_len)


def _is_other_rank(hit: Hit, twin: Hit) -> bool:
    is_near = hit.time - twin.time < CLOCK_SKEW_SECONDS
    return is_near and all(life.rank != hit.life.rank for life in twin.lives)
