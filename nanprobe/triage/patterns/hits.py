"""The steps in which a group's fault struck, and which of them are separate evidence."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nanprobe.incident.record import Record, Request
from nanprobe.triage.patterns.fleet import Life, served, uptime_at, worker_of
from nanprobe.triage.ranks import CLOCK_SKEW_SECONDS, Event, seconds

_BURST_SECONDS = 60
_LAUNCH_SECONDS = 120


class Hit(NamedTuple):
    """One step, however many requests and ranks it spoilt."""

    record: Record
    lives: list[Life]  # the origin's worker, then those that failed at the same site by themselves
    step: int
    time: float
    uptime: float | None
    batch_size: int  # 0 if unknown
    requests: list[Request]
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
        # `attach` reuses its ids, so it is the same request only if it has grown.
        if any(lengths.get((hit.life.id, r.id), r.kv_len) >= r.kv_len for r in hit.requests):
            yield hit
        lengths |= {(hit.life.id, request.id): request.kv_len for request in hit.requests}


def one_per_burst(hits: Iterable[Hit]) -> Iterator[Hit]:
    """Neighbouring steps hold nearly the same batch."""
    last: dict[str, float] = {}
    for hit in hits:
        if hit.life.id not in last or hit.time - last[hit.life.id] >= _BURST_SECONDS:
            last[hit.life.id] = hit.time
            yield hit


def one_per_launch(hits: Iterable[Hit]) -> Iterator[Hit]:
    """A process that failed once may be spoilt, and so may the other ranks of its server."""
    workers: set[str] = set()
    launches: set[tuple[str, int]] = set()
    for hit in hits:
        life, parallel = hit.life, hit.record.environment.get("parallel")
        is_new = life.id not in workers
        workers.update(each.id for each in hit.lives)
        is_parallel = isinstance(parallel, dict) and parallel.get("world_size", 1) != 1
        if is_parallel and life.host and life.started is not None:
            slot = int(life.started // _LAUNCH_SECONDS)
            is_new &= all((life.host, slot + near) not in launches for near in (-1, 0, 1))
            launches.add((life.host, slot))
        if is_new:
            yield hit


def is_storm(record: Record, life: Life) -> bool:
    return life.served - served(record.exposure) < record.repeats.count


def _hits(event: Event, fleet: dict[str, Life]) -> Iterator[Hit]:
    record = event.origin.record
    lives = [fleet[worker_of(each.record)] for each in (event.origin, *event.peers)]
    time, uptime, batch = seconds(record.time), uptime_at(record), record.batch
    yield Hit(record, list(lives), record.step, time, uptime, len(batch.requests), batch.affected)
    in_storm = bool(record.repeats.recent) and is_storm(record, lives[0])
    for repeat in record.repeats.recent:
        with contextlib.suppress(ValueError, OverflowError):  # a time that cannot be read
            later = seconds(repeat.time)
            age = None if uptime is None else max(uptime + later - time, 0)
            size, requests = repeat.batch_size, repeat.requests
            yield Hit(record, list(lives), repeat.step, later, age, size, requests, in_storm)


def _is_other_rank(hit: Hit, twin: Hit) -> bool:
    is_near = hit.time - twin.time < CLOCK_SKEW_SECONDS
    return is_near and all(life.rank != hit.life.rank for life in twin.lives)
