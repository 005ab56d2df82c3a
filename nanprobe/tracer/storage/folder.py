"""What is nanprobe's own in an incident folder, which many workers and their operator share.

Only names that nanprobe makes are counted or removed, and links are never followed.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nanprobe.incident import files
from nanprobe.incident.workers import MARKER, WORKERS
from nanprobe.tracer.identity import host_id

RECORD_ROOM = 64 << 10  # a record counts as this much more, since its repeats make it grow
_INCIDENT = re.compile(r"\d{8}T\d{6}Z-step\d+-rank\d+-[0-9a-f]{6}")
_WHOLE = (files.SNAPSHOT, files.TIMELINE, files.RECORD)  # in the order in which they are removed
_PARTS = tuple(f".{name}.part" for name in _WHOLE)
_RESERVATION = re.compile(r"\.reserved-(\d{1,18})\.part")
_HEARTBEAT = re.compile(r"[0-9a-f]{12}\.json|\.[0-9a-f]{12}\.json\.part|" + MARKER.pattern)
_KEPT_HEARTBEATS = 256
_STALE_SECONDS = 60
_LOCK_SECONDS = 10.0


@dataclass(frozen=True)
class Stored:
    """One incident's folder, and the size of each of nanprobe's files in it."""

    path: Path
    sizes: dict[str, int]

    @property
    def parts(self) -> list[str]:
        """List the unfinished files. With any, it is being written, or its writer was killed."""
        return [name for name in self.sizes if name not in _WHOLE]

    @property
    def reservations(self) -> dict[str, int]:
        return {name: int(m[1]) for name in self.sizes if (m := _RESERVATION.fullmatch(name))}

    @property
    def size(self) -> int:
        return max([sum(self.sizes.values()), *self.reservations.values()]) + RECORD_ROOM

    def remove(self) -> None:
        for name in _WHOLE:
            (self.path / name).unlink(missing_ok=True)
        _remove_if_empty(self.path)


def stored_incidents(directory: Path) -> list[Stored]:
    found = []
    for entry in _entries(directory):
        if _INCIDENT.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False):
            own = (each for each in _entries(entry.path) if _is_own(each.name))
            sizes = {name: status.st_size for name, status in _statuses(own)}
            found.append(Stored(Path(entry.path), sizes))
    return found


def used_bytes(directory: Path, incidents: list[Stored]) -> int:
    heartbeats = sum(status.st_size for _, status in _heartbeats(directory))
    return heartbeats + sum(each.size for each in incidents)


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Take the folder's lock, briefly. Without locks, or behind a stuck worker, go ahead anyway.

    This is not `filelock`, which on such a file system either raises or leaves a marker file.
    """
    for folder in (directory, directory / WORKERS):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (directory / WORKERS / "lock").open("ab") as file:
        deadline = time.monotonic() + _LOCK_SECONDS
        while _try_lock(file.fileno()) is False and time.monotonic() < deadline:
            time.sleep(0.01)
        yield


@contextlib.contextmanager
def reservation(incident: Path, size: int) -> Iterator[None]:
    """Tell other workers how large this folder will get. The lock ends with the process."""
    incident.mkdir(mode=0o700, exist_ok=True)
    marker = incident / f".reserved-{size}.part"
    try:
        with marker.open("wb", buffering=0) as file:
            _try_lock(file.fileno())
            file.write(host_id().encode())
            yield
    finally:
        with contextlib.suppress(OSError):
            marker.unlink()
        _remove_if_empty(incident)


def sweep(directory: Path) -> None:
    """Remove what killed workers left half written, and all but the newest heartbeats."""
    if any(each.parts for each in stored_incidents(directory)):
        with locked(directory):
            for stored in stored_incidents(directory):
                if stored.parts and _is_abandoned(stored):
                    for name in stored.parts:
                        (stored.path / name).unlink(missing_ok=True)
                    _remove_if_empty(stored.path)
    newest_first = sorted(_heartbeats(directory), key=lambda each: -each[1].st_mtime)
    for place, (name, status) in enumerate(newest_first):
        is_stale = status.st_mtime < time.time() - _STALE_SECONDS
        if is_stale and (place >= _KEPT_HEARTBEATS or not name.endswith(".json")):
            (directory / WORKERS / name).unlink(missing_ok=True)


def _is_own(name: str) -> bool:
    return name in _WHOLE or name in _PARTS or _RESERVATION.fullmatch(name) is not None


def _is_abandoned(stored: Stored) -> bool:
    """Whether its writer is dead. A free lock proves it only on this host; else go by age."""
    try:
        is_proven = True
        for name in stored.reservations:
            with (stored.path / name).open("r+b") as file:
                if (is_free := _try_lock(file.fileno())) is False:
                    return False
                is_proven &= bool(is_free) and file.read(64) in (b"", host_id().encode())
        ages = (time.time() - (stored.path / name).stat().st_mtime for name in stored.parts)
        return is_proven or all(age > _STALE_SECONDS for age in ages)
    except FileNotFoundError:  # its writer has just finished
        return False


def _try_lock(descriptor: int) -> bool | None:
    """Try to lock a file. Return None if the file system has no locks, as some network ones."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _heartbeats(directory: Path) -> Iterator[tuple[str, os.stat_result]]:
    return _statuses(e for e in _entries(directory / WORKERS) if _HEARTBEAT.fullmatch(e.name))


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:  # just evicted, or another user's
        return []


def _statuses(entries: Iterator[os.DirEntry[str]]) -> Iterator[tuple[str, os.stat_result]]:
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):
            if entry.is_file(follow_symlinks=False):
                yield entry.name, entry.stat(follow_symlinks=False)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
