"""Keeps the incident folder within `disk_quota`, across restarts and across workers."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nanprobe.errors import IncidentError
from nanprobe.incident import Cause, SnapshotState, files
from nanprobe.incident.record import Record, SnapshotStatus
from nanprobe.incident.store import find_incidents
from nanprobe.tracer.storage import folder
from nanprobe.tracer.storage.folder import Stored

EVICTED = SnapshotStatus(
    SnapshotState.NONE, ["It was removed to keep the folder within disk_quota."]
)
_SNAPSHOT_SHARE = 0.9  # the rest is kept for records


class Room(enum.Enum):
    NONE = enum.auto()
    RECORD = enum.auto()  # and its timeline
    ALL = enum.auto()


class _Worth(enum.IntEnum):
    NO_FAULT = enum.auto()  # a capture, or a client's own doing
    LATER = enum.auto()
    FIRST_OF_WORKER = enum.auto()
    FIRST_OF_KIND = enum.auto()  # never evicted


class _Label(NamedTuple):
    time: str
    step: int
    worker: str
    kind: tuple[str, str, str]  # without the layer, or one storm would make a first in each
    is_fault: bool

    @classmethod
    def of(cls, record: Record) -> "_Label":
        kind = record.cause, record.origin.kind, record.origin.backend
        is_fault = record.cause != Cause.MANUAL and not record.by_request
        return cls(record.time, record.step, record.worker, kind, is_fault)


class Quota:
    def __init__(self, directory: Path, limit: int) -> None:
        self._directory, self._limit = directory, limit
        self._labels: dict[str, _Label] = {}  # of settled incidents, so that each is read once

    @contextlib.contextmanager
    def reserve(self, record: Record, small: int, snapshot: int, *, evict: bool) -> Iterator[Room]:
        """Hold `small` bytes for the record and timeline, and room for the snapshot if it fits."""
        path = self._directory / record.id
        with contextlib.ExitStack() as stack:
            with folder.locked(self._directory):
                room = self._find_room(record, small + folder.RECORD_ROOM, snapshot, evict)
                if room is not Room.NONE:
                    size = small + snapshot * (room is Room.ALL)
                    stack.enter_context(folder.reservation(path, size))
            yield room

    def _find_room(self, record: Record, small: int, snapshot: int, evict: bool) -> Room:
        others = [e for e in folder.stored_incidents(self._directory) if e.path.name != record.id]
        over = folder.used_bytes(self._directory, others) + small - self._limit
        over_with_snapshot = over + snapshot + int(self._limit * (1 - _SNAPSHOT_SHARE))
        if (over_with_snapshot if snapshot else over) <= 0:
            return Room.ALL
        snapshots, folders = self._evictable(record, others) if evict else ([], [])
        if snapshot and _free(over_with_snapshot, snapshots, _snapshot_size, _remove_snapshot):
            return Room.ALL
        has_room = _free(over, snapshots, _snapshot_size, _remove_snapshot) or _free(
            over, folders, lambda each: each.size, Stored.remove
        )
        return Room.RECORD if has_room else Room.NONE

    def _evictable(self, record: Record, others: list[Stored]) -> tuple[list[Stored], list[Stored]]:
        """List the snapshots and the folders that may go for this record, least important first."""
        self._labels = {each.path.name: label for each in others if (label := self._label_of(each))}
        worths = _worths(self._labels | {record.id: _Label.of(record)})
        ceiling = min(worths[record.id], _Worth.FIRST_OF_WORKER)
        known = [each for each in others if each.path.name in worths and not each.parts]
        lesser = [each for each in known if worths[each.path.name] <= ceiling]
        lesser.sort(key=lambda each: (worths[each.path.name], self._labels[each.path.name]))
        # A worker writes again what has vanished, so in a storm equals would oust each other.
        spared = ceiling if ceiling is _Worth.LATER else None
        return lesser, [each for each in lesser if worths[each.path.name] is not spared]

    def _label_of(self, stored: Stored) -> _Label | None:
        """Read what ranks an incident. An unfinished or unreadable one gets None, and stays."""
        if label := self._labels.get(stored.path.name):
            return label
        record = None if stored.parts else _read(stored)
        return (
            _Label.of(record) if record and record.snapshot.state != SnapshotState.PENDING else None
        )


def _worths(labels: dict[str, _Label]) -> dict[str, _Worth]:
    worths = {}
    kinds = set()
    workers = set()
    for name, label in sorted(labels.items(), key=lambda item: item[1]):
        if not label.is_fault:
            worths[name] = _Worth.NO_FAULT
            continue
        worths[name] = _Worth.LATER if label.worker in workers else _Worth.FIRST_OF_WORKER
        if label.kind not in kinds:
            worths[name] = _Worth.FIRST_OF_KIND
        kinds.add(label.kind)
        workers.add(label.worker)
    return worths


def _free(
    needed: int,
    candidates: list[Stored],
    size: Callable[[Stored], int],
    remove: Callable[[Stored], None],
) -> bool:
    """Remove candidates until `needed` bytes are free. If they are too few, remove none."""
    if sum(map(size, candidates)) < needed:
        return False
    for each in candidates:
        if needed > 0 and size(each):
            needed -= size(each)
            remove(each)
    return True


def _snapshot_size(stored: Stored) -> int:
    return stored.sizes.get(files.SNAPSHOT, 0)


def _remove_snapshot(stored: Stored) -> None:
    (stored.path / files.SNAPSHOT).unlink(missing_ok=True)
    if record := _read(stored):
        files.write_record(stored.path, replace(record, snapshot=EVICTED))


def _read(stored: Stored) -> Record | None:
    with contextlib.suppress(IncidentError):
        if files.RECORD in stored.sizes:
            return find_incidents(stored.path).incidents[0].record
    return None
