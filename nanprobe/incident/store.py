"""Finds the incidents at a path: a file, a bundle, or a folder with any of them below it."""

import contextlib
import os
import stat
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident import SnapshotState
from nanprobe.incident.bundle import ANALYSIS, MANIFEST, MAX_JSON_BYTES, check_manifest
from nanprobe.incident.container import read_header
from nanprobe.incident.files import RECORD, SNAPSHOT, TIMELINE
from nanprobe.incident.record import Record, SnapshotStatus, parse_record
from nanprobe.incident.streams import Archive, Stream, enclosing_file, open_on_disk, unreadable
from nanprobe.incident.workers import WORKERS, is_running

_Opener = Callable[[Path], contextlib.AbstractContextManager[Stream]]
_PASSED_OVER = (WORKERS, "__MACOSX")
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
_COMPRESSED_STARTS = (b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # the last is zstd
_TAR, _TAR_AT = b"ustar", 257
_JSON_STARTS = (b"{", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")
_GIVE = (
    "Give an incident's folder, a snapshot file, a bundle, or the folder that NANPROBE_DIR named "
    "on the server."
)


@dataclass(frozen=True)
class Incident:
    """One rank's incident.

    In a bundle its paths lead through the zip, as in `bug.zip/ID/timeline.h5`. Every reader in this
    package takes such a path, and `streams.open_anywhere` gives the bytes.
    """

    record: Record
    path: Path  # its folder, or a lone file
    snapshot_path: Path | None
    timeline_path: Path | None = None
    analysis_path: Path | None = None  # what the maker of its bundle found in the snapshot


@dataclass
class Found:
    incidents: list[Incident] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why each damaged one was left out

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        try:
            yield
        except IncidentError as error:
            self.skipped.append(str(error))
        except OSError as error:
            self.skipped.append(str(unreadable(error)))


def find_incidents(path: Path) -> Found:
    """Open one incident, or all below a folder or in a zip, where damaged ones are skipped."""
    try:
        if zip_path := enclosing_file(path):
            return _open_zip(zip_path, path)
        if not stat.S_ISDIR(path.stat().st_mode):
            return _open_file(path)
        if _is_incident(names := _names_in(path)):
            return Found([_open_folder(path, names, open_on_disk)])
    except FileNotFoundError:
        raise IncidentError(f"{path} does not exist. {_GIVE}") from None
    except OSError as error:
        raise unreadable(error) from None
    return _walk(path)


def _walk(root: Path) -> Found:
    """Search a folder. Links to folders are not followed, so a loop of them does no harm."""
    found = Found()
    zips = []
    pending = [root]
    while pending:
        folder = pending.pop()
        with found.skipping():
            with os.scandir(folder) as listing:
                entries = {entry.name: entry for entry in listing}
            for name in sorted(entries, reverse=True):
                if entries[name].is_dir(follow_symlinks=False):
                    if name not in _PASSED_OVER:
                        pending.append(folder / name)
                elif name.lower().endswith(".zip") and not name.startswith("."):
                    zips.append(folder / name)
            if _is_incident(entries) and not folder.name.startswith("."):
                found.incidents.append(_open_folder(folder, entries, open_on_disk))
    # First, because of two copies the later one counts, and a bundle's is redacted.
    bundled = []
    for path in sorted(zips):
        with found.skipping(), open_on_disk(path) as stream:
            inside = _in_archive(Archive(stream), path)
            bundled += inside.incidents
            found.skipped += inside.skipped
    return Found(bundled + found.incidents, found.skipped)


def _open_file(path: Path) -> Found:
    if path.name in (RECORD, TIMELINE) and RECORD in (names := _names_in(path.parent)):
        return Found([_open_folder(path.parent, names, open_on_disk)])
    with open_on_disk(path) as stream:
        start, suffix = stream.file.read(8), path.suffix.lower()
        stream.file.seek(0)
        if start.startswith(_ZIP_STARTS) or suffix == ".zip":
            return _open_zip(path, path)
        if start.startswith(b"\x89HDF"):
            raise IncidentError(f"{path} is HDF5, and a timeline alone is no incident. {_GIVE}")
        # A snapshot begins with a length, whose upper half is zero.
        if suffix == ".json" or (start.startswith(_JSON_STARTS) and any(start[4:])):
            return Found([Incident(_read_record(stream), path, None)])
        try:
            return Found([Incident(read_header(stream).record, path, path)])
        except IncidentError:
            _refuse_packed(stream)  # only now, since a snapshot may begin with any four bytes
            raise


def _refuse_packed(stream: Stream) -> None:
    stream.file.seek(0)
    start = stream.file.read(_TAR_AT + len(_TAR))
    if start.startswith(_COMPRESSED_STARTS) or start[_TAR_AT:] == _TAR:
        raise IncidentError(
            f"{stream.path} is a tar archive or a compressed file, and nanprobe opens only zips. "
            "Unpack it, as with `tar -xf`, and give the folder or file that comes out."
        ) from None


def _open_zip(zip_path: Path, wanted: Path) -> Found:
    with open_on_disk(zip_path) as stream:
        is_part = wanted != zip_path and wanted.name in (RECORD, SNAPSHOT, TIMELINE)
        found = _in_archive(Archive(stream), wanted.parent if is_part else wanted)
    if not found.incidents and not found.skipped:
        raise IncidentError(f"{wanted} holds no incident, so it is not a bundle. {_GIVE}")
    return found


def _in_archive(archive: Archive, root: Path) -> Found:
    """Search a zip to any depth, since a desktop adds a folder each time that it zips."""
    found = Found()
    folders: dict[Path, set[str]] = {}
    for path in archive.members:
        if path.name == MANIFEST:
            with archive.open(path) as stream:
                check_manifest(stream, archive.members)
        folders.setdefault(path.parent, set()).add(path.name)
    for folder, names in sorted(folders.items()):
        if _is_incident(names) and folder.is_relative_to(root):
            with found.skipping():
                found.incidents.append(_open_folder(folder, names, archive.open))
    # GitHub takes a lone snapshot only in a zip.
    for path in archive.members:
        is_lone = path.suffix == ".safetensors" and not _is_incident(folders[path.parent])
        if is_lone and path.is_relative_to(root) and not path.name.startswith("."):
            with found.skipping(), archive.open(path) as stream:
                found.incidents.append(Incident(read_header(stream).record, path, path))
    return found


def _names_in(folder: Path) -> list[str]:
    return os.listdir(folder)  # noqa: PTH208 - a Path for each of 10,000 is slow


def _is_incident(names: Collection[str]) -> bool:
    return RECORD in names or SNAPSHOT in names


def _open_folder(folder: Path, names: Collection[str], opener: _Opener) -> Incident:
    with opener(folder / (RECORD if RECORD in names else SNAPSHOT)) as stream:
        record = _read_record(stream) if RECORD in names else read_header(stream).record
    others = (folder / name if name in names else None for name in (SNAPSHOT, TIMELINE, ANALYSIS))
    incident = Incident(record, folder, *others)
    is_pending = record.snapshot.state == SnapshotState.PENDING
    return replace(incident, record=_settled(incident, opener)) if is_pending else incident


def _settled(incident: Incident, opener: _Opener) -> Record:
    """Say what became of a pending snapshot. A worker that was killed cannot do so itself."""
    record = incident.record
    if incident.snapshot_path:  # it appears whole or not at all, and holds the finished record
        with contextlib.suppress(IncidentError), opener(incident.snapshot_path) as stream:
            return read_header(stream).record
    if is_running(incident.path.absolute().parent, record.worker):
        return record
    note = "The worker ended before it had written it."
    return replace(record, snapshot=SnapshotStatus(SnapshotState.NONE, [note]))


def _read_record(stream: Stream) -> Record:
    return parse_record(stream.read_all(MAX_JSON_BYTES), str(stream.path))
