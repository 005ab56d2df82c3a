"""Puts incidents on disk, and holds on to those that the disk cannot take yet."""

import contextlib
import errno
import logging
import os
import shlex
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

from nanprobe.errors import log_failure
from nanprobe.incident import files
from nanprobe.incident.record import Record, SnapshotStatus
from nanprobe.incident.snapshot import Snapshot
from nanprobe.incident.snapshot_file import snapshot_size, write_snapshot
from nanprobe.incident.summary import summarize
from nanprobe.tracer.folder import reservation
from nanprobe.tracer.log_budget import LogBudget
from nanprobe.tracer.quota import EVICTED, Quota, Room
from nanprobe.tracer.threads import DiskWatch

_RETRY_SECONDS = 10.0
_MOST_WAITING = 32
_INDEX_BYTES = 64 << 10  # of a snapshot's metadata, besides the record
_OVER_QUOTA = "the folder is at its disk_quota"


@dataclass
class _Waiting:
    """What is not on disk yet."""

    timeline: bytes | None
    snapshot: Snapshot | None


class Shelf:
    """For the writer's thread alone."""

    def __init__(self, directory: Path, quota: int, watch: DiskWatch) -> None:
        self.records: dict[str, Record] = {}
        self.folders: list[Path] = []
        self.budget = LogBudget(burst=64, interval=60)
        self.directory, self._quota, self._watch = directory, Quota(directory, quota), watch
        self._waiting: dict[str, _Waiting] = {}
        self._dropped: set[str] = set()  # known and counted, though they will never be written
        self._cut_short = 0
        self._unsaved: set[str] = set()
        self._next_try = 0.0

    @property
    def unwritten(self) -> int:
        return len(self._waiting) + len(self._dropped) + self._cut_short

    def announce(self, record: Record, timeline: bytes | None) -> None:
        """Write what the host knows, in case the device or the process dies in the long part."""
        size = len(record.to_json()) + len(timeline or b"")
        with (
            contextlib.suppress(OSError),
            self._watch.writing(),
            self._quota.reserve(record, size, 0, evict=False) as room,
        ):
            if room is not Room.NONE:
                self._write_small(record, timeline)

    def publish(self, record: Record, timeline: bytes | None, snapshot: Snapshot | None) -> None:
        self.records[record.id] = record
        self._waiting[record.id] = _Waiting(timeline, snapshot)
        problem = self._try(record.id)
        if problem is None:
            return
        # Host memory is not ours to fill, and the first incident is the one that matters.
        if sum(each.snapshot is not None for each in self._waiting.values()) > 1:
            self._leave_out_snapshot(record.id, "the disk could not take it")
        if len(self._waiting) > _MOST_WAITING:
            self._drop(record.id)
        fate = "it is tried again" if record.id in self._waiting else "it is only counted"
        self._log(record, f"It cannot be written to {self.directory} ({problem}), so {fate}.")

    def holds(self, name: str) -> bool:
        """An operator who cleared the folder wants the next one in full."""
        if name in self._waiting or name in self._dropped or _is_there(self.directory / name):
            return True
        self.records.pop(name, None)
        self._unsaved.discard(name)
        return False

    def update(self, record: Record) -> None:
        self.records[record.id] = record
        self._unsaved.add(record.id)

    def save(self, *, now_or_never: bool) -> None:
        """Write the counts that changed, and try again what failed."""
        if time.monotonic() < self._next_try and not now_or_never:
            return
        for name in list(self._waiting):
            if self._try(name):
                return
        try:
            for name in self._unsaved - self._dropped:
                if self.holds(name):
                    self._save_counts(self.records[name])
                self._unsaved.discard(name)
        except OSError:  # the heartbeat's line has said why
            self._next_try = time.monotonic() + _RETRY_SECONDS

    def _save_counts(self, record: Record) -> None:
        folder = self.directory / record.id
        if record.snapshot.state != "none" and not _is_there(folder / files.SNAPSHOT):
            record = self.records[record.id] = replace(record, snapshot=EVICTED)
        with reservation(folder, 0):  # or a sweep would take the new file for a leftover
            files.write_record(folder, record)

    def _try(self, name: str) -> str | None:
        """Returns what went wrong with the disk."""
        try:
            with self._watch.writing():
                self._store(name, self._waiting[name])
        except OSError as error:
            self._next_try = time.monotonic() + _RETRY_SECONDS
            return error.strerror or str(error)
        return None

    def _store(self, name: str, waiting: _Waiting) -> None:
        record, folder = self.records[name], self.directory / name
        text = len(record.to_json())
        small = text + len(waiting.timeline or b"")
        large = snapshot_size(waiting.snapshot) + text + _INDEX_BYTES if waiting.snapshot else 0
        with self._quota.reserve(record, small, large, evict=True) as room:
            if room is Room.NONE:
                self._drop(name)
                self._log(record, f"It is only counted: {_OVER_QUOTA}.")
                return
            if room is Room.RECORD:
                self._leave_out_snapshot(name, _OVER_QUOTA)
            if waiting.snapshot:
                self._write_small(
                    replace(record, snapshot=SnapshotStatus("pending")), waiting.timeline
                )
                self._write_snapshot(record, waiting.snapshot, large)
            self._write_small(self.records[name], waiting.timeline)
        del self._waiting[name]
        self.folders.append(folder)
        lack = f" It has no snapshot: {_OVER_QUOTA}." if large and room is Room.RECORD else ""
        self._log(
            record, f"Incident in {folder}.{lack} Next: nanprobe show {shlex.quote(str(folder))}"
        )

    def _write_small(self, record: Record, timeline: bytes | None) -> None:
        files.write_record(folder := self.directory / record.id, record)
        if timeline and not (folder / files.TIMELINE).exists():
            with files.replacing(folder / files.TIMELINE) as temporary:
                temporary.write_bytes(timeline)

    def _write_snapshot(self, record: Record, snapshot: Snapshot, size: int) -> None:
        # Filling the disk at every try would hurt whatever else writes to it.
        if shutil.disk_usage(self.directory).free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            write_snapshot(self.directory / record.id / files.SNAPSHOT, snapshot, record)
        except OSError:
            raise
        except Exception:
            log_failure("writing a snapshot")
            self._leave_out_snapshot(record.id, "writing it failed; see the server's log")

    def _leave_out_snapshot(self, name: str, reason: str) -> None:
        if self._waiting[name].snapshot:
            self._waiting[name].snapshot = None
            self._cut_short += 1
            status = SnapshotStatus("none", [f"It was left out: {reason}."])
            self.records[name] = replace(self.records[name], snapshot=status)

    def _drop(self, name: str) -> None:
        del self._waiting[name]
        self._dropped.add(name)

    def _log(self, record: Record, outcome: str) -> None:
        spoils_replies = record.origin.model == "target" and record.batch.affected
        level = logging.ERROR if spoils_replies else logging.WARNING
        self.budget.log(level, f"{summarize(record)} {outcome}")


def _is_there(path: Path) -> bool:
    """A disk that fails to answer has not said that it is gone."""
    try:
        return path.exists()
    except OSError:
        return True
