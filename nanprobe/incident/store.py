"""Finds the incidents at a path."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident.container import embedded_record
from nanprobe.incident.files import RECORD, SNAPSHOT, TIMELINE
from nanprobe.incident.record import Record, parse_record

_MAX_RECORD_BYTES = 16 << 20


@dataclass(frozen=True)
class Incident:
    """One rank's incident."""

    record: Record
    path: Path  # its folder, or a lone file
    snapshot_path: Path | None


@dataclass
class Found:
    incidents: list[Incident] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why each damaged one was left out


def find_incidents(path: Path) -> Found:
    """Open one incident, or all below a folder. Only in a folder is a damaged one skipped."""
    try:
        if path.is_file():
            return Found([_open_file(path)])
        if not path.is_dir():
            raise IncidentError(
                f"{path} does not exist, or is not a file or folder. Give an incident's folder, "
                "a snapshot file, or the folder that NANPROBE_DIR named on the server."
            )
        if _is_incident([child.name for child in path.iterdir()]):
            return Found([_open_folder(path)])
    except OSError as error:
        raise IncidentError(_unreadable(error)) from None
    return _walk(path)


def _walk(root: Path) -> Found:
    found = Found()
    for folder, children, names in os.walk(
        root, onerror=lambda error: found.skipped.append(_unreadable(error))
    ):
        children.sort()
        if _is_incident(names):
            try:
                found.incidents.append(_open_folder(Path(folder)))
            except IncidentError as error:
                found.skipped.append(str(error))
            except OSError as error:
                found.skipped.append(_unreadable(error))
    return found


def _is_incident(names: list[str]) -> bool:
    return RECORD in names or SNAPSHOT in names


def _open_folder(folder: Path) -> Incident:
    snapshot = folder / SNAPSHOT
    if not (folder / RECORD).is_file():
        return Incident(embedded_record(snapshot), folder, snapshot)
    return Incident(_read_record(folder / RECORD), folder, snapshot if snapshot.exists() else None)


def _open_file(path: Path) -> Incident:
    if path.name in (RECORD, TIMELINE) and (path.parent / RECORD).exists():
        return _open_folder(path.parent)
    if path.suffix.lower() == ".json":
        return Incident(_read_record(path), path, None)
    return Incident(embedded_record(path), path, path)


def _read_record(path: Path) -> Record:
    if path.stat().st_size > _MAX_RECORD_BYTES:
        raise IncidentError(f"{path} is over 16 MiB, so it is not a record that nanprobe wrote.")
    return parse_record(path.read_bytes(), str(path))


def _unreadable(error: OSError) -> str:
    return (
        f"{error.filename} cannot be read ({error.strerror}). "
        "Incidents are private to the server's user: run as that user, or copy them."
    )
