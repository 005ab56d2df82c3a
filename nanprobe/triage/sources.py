"""Gathers the incidents and the heartbeats below several paths."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident.store import Found, find_incidents
from nanprobe.incident.workers import WORKERS, Worker, read_workers


def gather_sources(paths: Iterable[Path]) -> tuple[Found, list[Worker]]:
    everything = Found()
    whole: set[Path] = set()
    beside: set[Path] = set()
    for path in paths:
        try:
            found = find_incidents(path)
        except IncidentError as error:
            if not os.path.lexists(path):
                raise
            everything.skipped.append(str(error))
            continue
        everything.incidents += found.incidents
        everything.skipped += found.skipped
        known = {str(incident.path) for incident in found.incidents}
        if str(path) in known:
            beside.add(path.absolute().parent)
        else:
            whole.update(_folders_with_heartbeats(path, known))
    if everything.skipped and not everything.incidents:
        raise IncidentError(everything.skipped[0])
    heartbeats = []
    own = {incident.record.worker for incident in everything.incidents}
    for folder in sorted(whole | beside):
        with everything.skipping():
            workers, skipped = read_workers(folder)
            # Incidents that were picked one by one are no sample of the other workers beside them.
            heartbeats += [each for each in workers if folder in whole or each.id in own]
            everything.skipped += skipped
    return everything, heartbeats


def _folders_with_heartbeats(root: Path, incidents: set[str]) -> Iterator[Path]:
    """Also those of hosts that never had an incident."""
    if root.name == WORKERS:
        yield root.absolute().parent
    for folder, children, _ in os.walk(root):
        if WORKERS in children:
            yield Path(folder).absolute()
        others = (name for name in children if str(Path(folder, name)) not in incidents)
        children[:] = [name for name in others if name != WORKERS]
