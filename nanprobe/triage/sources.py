"""Gathers the incidents and the heartbeats below several paths."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident.store import Incident, find_incidents
from nanprobe.incident.workers import WORKERS, Worker, read_worker


@dataclass
class Sources:
    incidents: list[Incident] = field(default_factory=list)
    heartbeats: list[Worker] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why each damaged file was left out


def gather_sources(paths: Iterable[Path]) -> Sources:
    sources = Sources()
    folders: set[Path] = set()
    beside: set[Path] = set()
    for path in paths:
        try:
            found = find_incidents(path)
        except IncidentError as error:
            if not os.path.lexists(path):
                raise
            sources.skipped.append(str(error))
            continue
        sources.incidents += found.incidents
        sources.skipped += found.skipped
        known = {str(incident.path) for incident in found.incidents}
        if str(path) in known:
            beside.add(path.absolute().parent / WORKERS)
        else:
            folders.update(_heartbeat_folders(path, known))
    if sources.skipped and not sources.incidents:
        raise IncidentError(sources.skipped[0])
    files = {file for folder in folders for file in folder.glob("[!.]*.json")}
    # Incidents that were picked one by one are no sample of the other workers beside them.
    own = {incident.record.worker for incident in sources.incidents}
    files |= {file for folder in beside for file in folder.glob("*.json") if file.stem in own}
    for file in sorted(filter(os.path.isfile, files), key=str):
        try:
            sources.heartbeats.append(read_worker(file))
        except IncidentError as error:
            sources.skipped.append(str(error))
    return sources


def _heartbeat_folders(root: Path, incidents: set[str]) -> Iterator[Path]:
    """Also those of hosts that never had an incident."""
    if root.name == WORKERS:
        yield root.absolute()
    for folder, children, _ in os.walk(root):
        if WORKERS in children:
            yield Path(folder, WORKERS).absolute()
        children[:] = [
            name
            for name in children
            if name != WORKERS and str(Path(folder, name)) not in incidents
        ]
