"""Writes this worker's incidents to disk, and holds on to those that the disk cannot take yet."""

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
from nanprobe.incident import Cause, SnapshotState, files
from nanprobe.incident.record import Record, SnapshotStatus
from nanprobe.incident.snapshot import Snapshot
from nanprobe.incident.snapshot_file import snapshot_size, write_snapshot
from nanprobe.operations.summary import summarize
from nanprobe.tracer.storage.folder import reservation
from nanprobe.tracer.storage.quota import EVICTED, Quota, Room
from nanprobe.tracer.threads import DiskWatch, LogBudget

_RETRY_SECONDS = 10.0
_DROPPED_SECONDS = 60.0  # after which the next such hit is tried afresh
_MOST_WAITING = 32
_NO_DISK = "the disk could not take it"
OVER_QUOTA = "the folder is at its disk_quota"
_MAY_BE_VICTIM = "A rank that writes to another folder may have had it first."
_INDEX_BYTES = 64 << 10  # of a snapshot's metadata, besides the record


class Outbox:
    """The incidents that this worker has written, or will. Only the writer thread uses it."""

    def __init__(self, directory: Path, quota: int, watch: DiskWatch) -> None:
        self.folders: list[Path] = []
        self._directory = directory
        self._quota = Quota(directory, quota)
        self._watch = watch
        self._budget = LogBudget(burst=64, interval=60)
        self._files: dict[str, _Files] = {}
        self._waiting: list[str] = []  # oldest first
        self._dropped: dict[str, float] = {}  # only counted, until that time
        self._unsaved: set[str] = set()
        self._held: set[str] = set()  # incidents whose log line waits for the other ranks
        self._never_had_snapshot: set[str] = set()
        self._losses = 0
        self._next_try = 0.0

    @property
    def unwritten(self) -> int:
        return len(self._waiting) + self._losses

    def record(self, name: str) -> Record:
        return self._files[name].record

    def announce(self, record: Record, timeline: bytes | None) -> None:
        """Write a first record now, in case the device or the process dies during the snapshot."""
        with contextlib.suppress(OSError), self._watch.writing():
            _Files(record, timeline).write(self._directory, self._quota, evict=False)

    def publish(
        self, record: Record, timeline: bytes | None, snapshot: Snapshot | None, advice: str = ""
    ) -> Path | None:
        """Write the finished incident, and log it with `advice`. Return its folder, if on disk."""
        name = record.id
        self._files[name] = _Files(record, timeline, snapshot, advice=advice)
        self._waiting.append(name)
        if snapshot is None:
            self._never_had_snapshot.add(name)
        if problem := self._try(name):
            if record.cause == Cause.MANUAL or len(self._waiting) > _MOST_WAITING:
                self._drop(name)
            self._keep_one_snapshot()
            fate = "it is tried again" if name in self._waiting else "it is only counted"
            self._log(name, f"It cannot be written to {self._directory} ({problem}), so {fate}.")
        return self._directory / name if self._is_written(name) else None

    def holds(self, name: str) -> bool:
        """Whether the incident still exists. If it was deleted, the next is written in full."""
        if name in self._waiting or time.monotonic() < self._dropped.get(name, 0):
            return True
        try:
            if name not in self._dropped and (self._directory / name).exists():
                return True
        except OSError:  # a disk that fails to answer has not said that it is gone
            return True
        self._files.pop(name, None)
        self._dropped.pop(name, None)
        self._never_had_snapshot.discard(name)
        return False

    def lacks_snapshot(self, name: str) -> bool:
        """Whether a later hit's snapshot would be worth an incident of its own."""
        has_recovered = self._files[name].loss == _NO_DISK and not self._waiting
        return has_recovered or name in self._never_had_snapshot

    def update(self, record: Record) -> None:
        self._files[record.id].record = record
        self._unsaved.add(record.id)

    def hold_log_line(self, name: str) -> None:
        self._held.add(name)

    def release_log_line(self, name: str, origin: Record, *, may_be_victim: bool) -> None:
        if name in self._held and self._is_written(name):
            if origin.id != name:
                self._log_written(name, origin)
            else:
                self._log_written(name, hint=_MAY_BE_VICTIM if may_be_victim else "")
        self._held.discard(name)

    def log_repeat(self, name: str) -> None:
        if self._is_written(name):
            count, folder = self.record(name).repeats.count, self._directory / name
            self._budget.log(logging.WARNING, f"repeat {count} of the incident in {folder}.")

    def save(self, *, now_or_never: bool) -> None:
        """Write the counts that changed, and try again what failed."""
        if now_or_never or time.monotonic() >= self._next_try:
            for name in list(self._waiting):
                self._try(name)
        for name in list(self._unsaved):
            with contextlib.suppress(OSError), self._watch.writing():  # the heartbeat logs why
                if self.holds(name) and self._is_written(name):
                    self._files[name].write_counts(self._directory)
                self._unsaved.remove(name)

    def close(self) -> None:
        for name in list(self._waiting):
            self._files[name].leave_out_snapshot(_NO_DISK)
            self._try(name)

    def _try(self, name: str) -> str | None:
        """Try to write an incident, and return what went wrong with the disk, if anything."""
        unwritten, folder = self._files[name], self._directory / name
        try:
            with self._watch.writing():
                has_room = unwritten.write(self._directory, self._quota)
        except OSError as error:
            self._next_try = time.monotonic() + _RETRY_SECONDS
            return error.strerror or str(error)
        if not has_room:
            self._drop(name)
            self._log(name, f"It is only counted: {OVER_QUOTA}.")
            return None
        self._waiting.remove(name)
        self._losses += unwritten.loss is not None
        self.folders.append(folder)
        if name not in self._held:
            self._log_written(name)
        return None

    def _log_written(self, name: str, origin: Record | None = None, hint: str = "") -> None:
        """Say where an incident is, and point to the fault behind it if that is another one."""
        record, loss = self.record(name), self._files[name].loss
        notes = [f"Incident in {self._directory / name}.", hint]
        if loss:
            notes.append(f"It has no snapshot: {loss}.")
        if origin:
            notes.append(f"Rank {origin.origin.rank} had it first.")
        elif record.written_by:
            notes.append("An earlier fault spoilt those KV blocks.")
        first = self._directory / (origin.id if origin else record.written_by or name)
        notes.append(f"Next: nanprobe show {shlex.quote(str(first))}")
        self._log(name, " ".join(filter(None, notes)), is_origin=origin is None)

    def _keep_one_snapshot(self) -> None:
        """Drop all waiting snapshots but the first, which matters most, to spare host memory."""
        holders = [each for name in self._waiting if (each := self._files[name]).snapshot]
        for unwritten in sorted(holders, key=lambda each: each.record.cause == Cause.MISMATCH)[1:]:
            unwritten.leave_out_snapshot(_NO_DISK)

    def _drop(self, name: str) -> None:
        self._waiting.remove(name)
        self._losses += 1
        self._files[name] = _Files(self.record(name))
        self._dropped[name] = time.monotonic() + _DROPPED_SECONDS

    def _is_written(self, name: str) -> bool:
        return name not in self._waiting and name not in self._dropped

    def _log(self, name: str, outcome: str, *, is_origin: bool = True) -> None:
        record = self.record(name)
        spoils_replies = record.origin.model == "target" and (record.batch.affected or record.feeds)
        is_error = spoils_replies and is_origin and not record.by_request
        line = [summarize(record), self._files[name].advice if is_origin else "", outcome]
        self._budget.log(
            logging.ERROR if is_error else logging.WARNING, " ".join(filter(None, line))
        )


@dataclass
class _Files:
    """An incident's record, and what else of it is not on disk yet."""

    record: Record
    timeline: bytes | None = None
    snapshot: Snapshot | None = None
    loss: str | None = None  # why the snapshot that it had is left out
    advice: str = ""  # for its line in the log

    def leave_out_snapshot(self, reason: str) -> None:
        if self.snapshot:
            status = SnapshotStatus(SnapshotState.NONE, [f"It was left out: {reason}."])
            self.record = replace(self.record, snapshot=status)
            self.snapshot = None
            self.loss = reason

    def write(self, directory: Path, quota: Quota, *, evict: bool = True) -> bool:
        """Write the files, or return False if there is no room. Safe to retry after an OSError."""
        folder, text = directory / self.record.id, len(self.record.to_json())
        large = snapshot_size(self.snapshot) + text + _INDEX_BYTES if self.snapshot else 0
        small = text + len(self.timeline or b"")
        with quota.reserve(self.record, small, large, evict=evict) as room:
            if room is Room.NONE:
                return False
            if room is Room.RECORD:
                self.leave_out_snapshot(OVER_QUOTA)
            if self.snapshot:
                self._write_small(
                    folder, replace(self.record, snapshot=SnapshotStatus(SnapshotState.PENDING))
                )
                self._write_snapshot(folder, self.snapshot, large)
            self._write_small(folder, self.record)
        self.timeline = self.snapshot = None
        return True

    def write_counts(self, directory: Path) -> None:
        folder = directory / self.record.id
        if (
            self.record.snapshot.state != SnapshotState.NONE
            and not (folder / files.SNAPSHOT).exists()
        ):
            self.record = replace(self.record, snapshot=EVICTED)
        with reservation(folder, 0):  # or a sweep would take the new file for a leftover
            files.write_record(folder, self.record)

    def _write_small(self, folder: Path, record: Record) -> None:
        files.write_record(folder, record)
        if self.timeline and not (folder / files.TIMELINE).exists():
            with files.replacing(folder / files.TIMELINE) as temporary:
                temporary.write_bytes(self.timeline)

    def _write_snapshot(self, folder: Path, snapshot: Snapshot, size: int) -> None:
        # Filling the disk at every try would hurt whatever else writes to it.
        if shutil.disk_usage(folder).free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            write_snapshot(folder / files.SNAPSHOT, snapshot, self.record)
        except OSError:
            raise
        except Exception:
            log_failure("writing a snapshot")
            self.leave_out_snapshot("writing it failed; see the log")
