"""Writes one incident's files, within the quota, in an order that any crash can cut short."""

import errno
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from nanprobe.errors import log_failure
from nanprobe.incident import files
from nanprobe.incident.record import Record, SnapshotStatus
from nanprobe.incident.snapshot import Snapshot
from nanprobe.incident.snapshot_file import snapshot_size, write_snapshot
from nanprobe.tracer.folder import reservation
from nanprobe.tracer.quota import EVICTED, Quota, Room

OVER_QUOTA = "the folder is at its disk_quota"
_INDEX_BYTES = 64 << 10  # of a snapshot's metadata, besides the record


@dataclass
class Filing:
    """An incident's record, and what else of it is not on disk yet."""

    record: Record
    timeline: bytes | None = None
    snapshot: Snapshot | None = None
    loss: str | None = None  # why the snapshot that it had is left out

    def leave_out_snapshot(self, reason: str) -> None:
        if self.snapshot:
            status = SnapshotStatus("none", [f"It was left out: {reason}."])
            self.record, self.snapshot, self.loss = (
                replace(self.record, snapshot=status),
                None,
                reason,
            )

    def write(self, directory: Path, quota: Quota, *, evict: bool = True) -> bool:
        """False if not even the record has room. After an OSError it may be called again."""
        folder, text = directory / self.record.id, len(self.record.to_json())
        large = snapshot_size(self.snapshot) + text + _INDEX_BYTES if self.snapshot else 0
        small = text + len(self.timeline or b"")
        with quota.reserve(self.record, small, large, evict=evict) as room:
            if room is Room.NONE:
                return False
            if room is Room.RECORD:
                self.leave_out_snapshot(OVER_QUOTA)
            if self.snapshot:
                self._write_small(folder, replace(self.record, snapshot=SnapshotStatus("pending")))
                self._write_snapshot(folder, self.snapshot, large)
            self._write_small(folder, self.record)
        self.timeline = self.snapshot = None
        return True

    def write_counts(self, directory: Path) -> None:
        folder = directory / self.record.id
        if self.record.snapshot.state != "none" and not (folder / files.SNAPSHOT).exists():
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
            self.leave_out_snapshot("writing it failed; see the server's log")
