"""The steps in which a group's fault struck, and which of them are separate evidence."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nanprobe.incident.ranks import CLOCK_SKEW_SECONDS, Event, seconds
from nanprobe.incident.record import Record, Request
from nanprobe.triage.fleet import WorkerRun, served, uptime_at, worker_of

_BURST_SECONDS = 60
_SLOT_SECONDS = 120
_SETTINGS = ("model", "device", "driver", "dtype", "kv_cache_dtype", "quantization")
_SIZES = ("tp_size", "pp_size", "dp_size")


class Hit(NamedTuple):
    """One bad step, however many requests and ranks it spoilt."""

    record: Record
    lives: list[
        WorkerRun
    ]  # the origin's worker, then those that failed at the same site by themselves
    step: int
    time: float
    uptime: float | None
    batch_size: int  # 0 if unknown
    requests: list[Request]
    victims: Sequence[WorkerRun] = ()
    in_storm: bool = False  # a repeat on a worker that has served next to nothing healthy since

    @property
    def life(self) -> WorkerRun:
        return self.lives[0]


def hits_of(events: Iterable[Event], fleet: dict[str, WorkerRun]) -> list[Hit]:
    """List a group's hits, oldest first. A step that several ranks counted is one hit."""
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
    """Keep the hits on new requests, since one that was hit is likely to be hit at every step."""
    lengths: dict[tuple[str, str], int] = {}
    for hit in hits:
        if not all(_goes_on(each, lengths.get((hit.life.id, each.id))) for each in hit.requests):
            yield hit
        lengths |= {(hit.life.id, request.id): request.kv_len for request in hit.requests}


def one_per_burst(hits: Iterable[Hit]) -> Iterator[Hit]:
    """Keep one hit of each burst, since neighbouring steps hold nearly the same batch."""
    last: dict[str, float] = {}
    for hit in hits:
        if hit.life.id not in last or hit.time - last[hit.life.id] >= _BURST_SECONDS:
            last[hit.life.id] = hit.time
            yield hit


def is_storm(record: Record, life: WorkerRun) -> bool:
    return life.served - served(record.exposure) < record.repeats.count


def _hits(event: Event, fleet: dict[str, WorkerRun]) -> Iterator[Hit]:
    record = event.origin.record
    lives = [fleet[worker_of(each.record)] for each in (event.origin, *event.peers)]
    time = seconds(record.time)
    uptime = uptime_at(record)
    batch = record.batch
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
    """Whether this continues an earlier request. `attach` reuses ids, so it must have grown."""
    return last_length is not None and request.kv_len > max(last_length, request.query_len)


def _is_other_rank(hit: Hit, twin: Hit) -> bool:
    is_near = hit.time - twin.time < CLOCK_SKEW_SECONDS
    return is_near and all(life.rank != hit.life.rank for life in twin.lives)


class ServerStarts:
    def __init__(self, hits: Iterable[Hit]) -> None:
        """Find each server start's first hit. `hits` is oldest first."""
        self.firsts: list[Hit] = []
        self._by_worker: dict[str, Hit] = {}
        self._by_start: dict[tuple[str, int], Hit] = {}
        for hit in hits:
            if (first := self.first_hit(hit.life)) is None:
                self.firsts.append(first := hit)
            for life in (*hit.lives, *hit.victims):
                self._by_worker.setdefault(life.id, first)
            parallel = hit.record.environment.get("parallel")
            is_parallel = isinstance(parallel, dict) and parallel.get("world_size", 1) != 1
            if is_parallel and (slot := _slot(hit.life)):
                self._by_start.setdefault(slot, first)

    def first_hit(self, life: WorkerRun) -> Hit | None:
        """Give the first hit in this worker's server."""
        if life.id in self._by_worker or not (slot := _slot(life)):
            return self._by_worker.get(life.id)
        nearby = (self._by_start.get((slot[0], slot[1] + near)) for near in (0, -1, 1))
        return next(filter(None, nearby), None)


def _slot(life: WorkerRun) -> tuple[str, int] | None:
    if life.host is None or life.started is None:
        return None
    return life.host, int(life.started // _SLOT_SECONDS)


def ranges_of(hits: Sequence[Hit]) -> dict[str, list[int]]:
    """Give the least and the greatest value of each measure, over the hits."""
    values = {
        "kv_len": [request.kv_len for hit in hits for request in hit.requests],
        "batch_size": [hit.batch_size for hit in hits if hit.batch_size > 0],
        "uptime_seconds": [int(hit.uptime) for hit in hits if hit.uptime is not None],
    }
    return {name: [min(each), max(each)] for name, each in values.items() if each}


def counts_of(hits: Sequence[Hit]) -> dict[str, dict[str, int]]:
    """Count how many hits had each value, the commonest first."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for hit in hits:
        for phase in {request.phase for request in hit.requests}:
            counts["phase"][phase] += 1
    alike = defaultdict(list)
    for hit in hits:
        alike[hit.record.id, *(life.id for life in hit.lives)].append(hit)
    for same in alike.values():
        for name, value in dict.fromkeys(_values(same[0])):
            counts[name][value] += len(same)
    return {
        name: dict(sorted(values.items(), key=lambda item: (-item[1], item[0])))
        for name, values in counts.items()
    }


def _values(hit: Hit) -> Iterator[tuple[str, str]]:
    pairs: list[tuple[str, object]] = [("layer", hit.record.origin.layer)]
    for life in hit.lives:
        pairs += [("rank", life.rank), ("gpu", life.gpu), ("host", life.host)]
    pairs += _set_up(hit.record).items()
    return ((name, str(value)) for name, value in pairs if value is not None)


def _set_up(record: Record) -> dict[str, Any]:
    environment = record.environment
    versions, parallel = (_mapping(environment.get(key)) for key in ("versions", "parallel"))
    layout = " ".join(f"{key[:2]}={parallel[key]}" for key in _SIZES if key in parallel)
    return {
        **{key: environment.get(key) for key in _SETTINGS},
        "parallel": layout + (" ep" if parallel.get("expert_parallel") else "") or None,
        "vllm": versions.get("vllm"),
        **{name: versions[name] for name in ("sglang", "sglang-kt") if name in versions},
        "flashinfer": versions.get("flashinfer-python"),
        "torch": versions.get("torch"),
    }


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
