"""`list_incidents` and `hit_requests`, which read records alone, and so need no torch."""

import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from nanprobe import settings
from nanprobe.engines.profile import profile_of
from nanprobe.errors import IncidentError, log
from nanprobe.incident import store
from nanprobe.incident.ranks import earliest, in_utc, merge_ranks, seconds, timed_hits
from nanprobe.incident.record import Record
from nanprobe.incident.store import Found, find_incidents
from nanprobe.operations.summary import summarize
from nanprobe.text import printable

PathLike = str | os.PathLike[str]
_REQUESTS_PER_REPEAT = 8  # the most that a record of format 1 names


@dataclass(frozen=True)
class ListedIncident:
    """One line of `nanprobe list`. Its `path` is for `open_incident` and `replay_incident`."""

    id: str
    path: Path
    summary: str
    cause: str
    time: datetime
    last_hit: datetime


@dataclass(frozen=True)
class HitRequests:
    """The requests that were hit. Ask with `output.request_id in hit.ids`."""

    ids: frozenset[str]  # a request is there under each id by which its caller may know it
    is_complete: bool  # if not, records are missing, and a request that is absent may be hit too


def list_incidents(
    path: PathLike | None = None, *, since: datetime | None = None
) -> list[ListedIncident]:
    """List the incidents in a folder or a bundle, with their ranks merged, oldest first.

    `path` defaults to the setting `dir`. With `since`, only those that have struck since then are
    listed. A damaged incident is skipped with a warning in the log. Raises `NanprobeError` if
    the path cannot be read.
    """
    return [
        ListedIncident(
            id=(record := event.origin.record).id,
            path=event.origin.path,
            summary=summarize(record),
            cause=record.cause,
            time=in_utc(seconds(record.time)),
            last_hit=event.last_hit,
        )
        for event in merge_ranks(_read(path).incidents)
        if since is None or event.last_hit.timestamp() >= _start(since)
    ]


def hit_requests(path: PathLike | None = None, *, since: datetime | None = None) -> HitRequests:
    """Name the requests that the incidents there hit, in their repeats and on every rank too.

    The arguments are those of `list_incidents`. Give `since` if the folder outlives the engine,
    because vLLM's offline `LLM` counts its ids from 0 at every start.
    """
    found, start = _read(path), _start(since) if since else -float("inf")
    ids: set[str] = set()
    is_complete = not found.skipped and (path is not None or settings.load().dir.exists())
    for record in (each.record for each in found.incidents if each.record.is_served_fault):
        names = profile_of(record.environment).request_names
        hits = [hit for time, hit in timed_hits(record) if time >= start]
        ids.update(name for hit in hits for each in hit.requests for name in names(each.id))
        is_complete &= not _lost_some(record, start)
    return HitRequests(frozenset(ids), is_complete)


def _lost_some(record: Record, start: float) -> bool:
    """A record names all of its own step's requests, but only some of its last few repeats'."""
    repeats = timed_hits(record)[1:]
    is_cut = any(
        time >= start and _REQUESTS_PER_REPEAT <= len(hit.requests) != hit.batch_size
        for time, hit in repeats
    )
    # Those that were dropped came before the first that was kept.
    dropped_until = repeats[0][0] if repeats else seconds(record.time)
    return is_cut or (record.repeats.count > len(repeats) and dropped_until >= start)


def earliest_origin(path: PathLike) -> store.Incident:
    if not (incidents := _read(path).incidents):
        raise IncidentError(f"{os.fspath(path)} holds no incident.")
    return earliest(merge_ranks(incidents)).origin


def _read(path: PathLike | None) -> Found:
    folder = settings.load().dir if path is None else Path(path)
    if path is None and not folder.exists():  # before any server has used it
        return Found()
    found = find_incidents(folder)
    if found.skipped and not found.incidents:
        raise IncidentError(found.skipped[0])
    for reason in found.skipped:
        log.warning("nanprobe: skipped an incident: %s", printable(reason))
    return found


def _start(since: datetime) -> float:
    """A record's times are cut to milliseconds, and so may seem to come just before `since`."""
    return since.replace(microsecond=since.microsecond // 1000 * 1000).timestamp()
