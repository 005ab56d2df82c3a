"""Knows this worker's incidents, and holds on to those that the disk cannot take yet."""

import contextlib
import logging
import shlex
import time
from pathlib import Path

from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.incident.summary import summarize
from nanprobe.tracer.filing import OVER_QUOTA, Filing
from nanprobe.tracer.log_budget import LogBudget
from nanprobe.tracer.quota import Quota
from nanprobe.tracer.threads import DiskWatch

_RETRY_SECONDS = 10.0
_DROPPED_SECONDS = 60.0  # after which the next such hit is tried afresh
_MOST_WAITING = 32
_NO_DISK = "the disk could not take it"


class Shelf:
    """For the writer's thread alone."""

    def __init__(self, directory: Path, quota: int, watch: DiskWatch) -> None:
        self.folders: list[Path] = []
        self._directory, self._quota, self._watch = directory, Quota(directory, quota), watch
        self._budget = LogBudget(burst=64, interval=60)
        self._filings: dict[str, Filing] = {}
        self._waiting: list[str] = []  # oldest first
        self._dropped: dict[str, float] = {}  # only counted, until that time
        self._unsaved: set[str] = set()
        self._never_had_snapshot: set[str] = set()
        self._losses = 0
        self._next_try = 0.0

    @property
    def unwritten(self) -> int:
        return len(self._waiting) + self._losses

    def record(self, name: str) -> Record:
        return self._filings[name].record

    def announce(self, record: Record, timeline: bytes | None) -> None:
        """Write what the host knows, in case the device or the process dies in the long part."""
        with contextlib.suppress(OSError), self._watch.writing():
            Filing(record, timeline).write(self._directory, self._quota, evict=False)

    def publish(
        self, record: Record, timeline: bytes | None, snapshot: Snapshot | None
    ) -> Path | None:
        """Returns its folder, if it is on disk now."""
        name = record.id
        self._filings[name] = Filing(record, timeline, snapshot)
        self._waiting.append(name)
        if snapshot is None:
            self._never_had_snapshot.add(name)
        if problem := self._try(name):
            if record.cause == "manual" or len(self._waiting) > _MOST_WAITING:
                self._drop(name)
            self._keep_one_snapshot()
            fate = "it is tried again" if name in self._waiting else "it is only counted"
            self._log(name, f"It cannot be written to {self._directory} ({problem}), so {fate}.")
        return self._directory / name if self._is_written(name) else None

    def holds(self, name: str) -> bool:
        """An operator who cleared the folder wants the next one in full."""
        if name in self._waiting or time.monotonic() < self._dropped.get(name, 0):
            return True
        try:
            if name not in self._dropped and (self._directory / name).exists():
                return True
        except OSError:  # a disk that fails to answer has not said that it is gone
            return True
        self._filings.pop(name, None)
        self._dropped.pop(name, None)
        self._never_had_snapshot.discard(name)
        return False

    def lacks_snapshot(self, name: str) -> bool:
        """Whether a later hit's snapshot would be worth an incident of its own."""
        has_recovered = self._filings[name].loss == _NO_DISK and not self._waiting
        return has_recovered or name in self._never_had_snapshot

    def update(self, record: Record) -> None:
        self._filings[record.id].record = record
        self._unsaved.add(record.id)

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
                    self._filings[name].write_counts(self._directory)
                self._unsaved.remove(name)

    def close(self) -> None:
        for name in list(self._waiting):
            self._filings[name].leave_out_snapshot(_NO_DISK)
            self._try(name)

    def _try(self, name: str) -> str | None:
        """Returns what went wrong with the disk."""
        filing, folder = self._filings[name], self._directory / name
        try:
            with self._watch.writing():
                has_room = filing.write(self._directory, self._quota)
        except OSError as error:
            self._next_try = time.monotonic() + _RETRY_SECONDS
            return error.strerror or str(error)
        if not has_room:
            self._drop(name)
            self._log(name, f"It is only counted: {OVER_QUOTA}.")
            return None
        self._waiting.remove(name)
        self._losses += filing.loss is not None
        self.folders.append(folder)
        lack = f" It has no snapshot: {filing.loss}." if filing.loss else ""
        self._log(
            name, f"Incident in {folder}.{lack} Next: nanprobe show {shlex.quote(str(folder))}"
        )
        return None

    def _keep_one_snapshot(self) -> None:
        """Host memory is not ours to fill. The first NaN matters most."""
        holders = [each for name in self._waiting if (each := self._filings[name]).snapshot]
        for filing in sorted(holders, key=lambda each: each.record.cause == "mismatch")[1:]:
            filing.leave_out_snapshot(_NO_DISK)

    def _drop(self, name: str) -> None:
        self._waiting.remove(name)
        self._losses += 1
        self._filings[name] = Filing(self.record(name))
        self._dropped[name] = time.monotonic() + _DROPPED_SECONDS

    def _is_written(self, name: str) -> bool:
        return name not in self._waiting and name not in self._dropped

    def _log(self, name: str, outcome: str) -> None:
        record = self.record(name)
        spoils_replies = record.origin.model == "target" and record.batch.affected
        level = logging.ERROR if spoils_replies else logging.WARNING
        self._budget.log(level, f"{summarize(record)} {outcome}")
