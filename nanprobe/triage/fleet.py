"""Gathers a fleet's incidents and heartbeats, and describes each start of each of its workers."""

import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident.ranks import seconds
from nanprobe.incident.record import Cell, Exposure, Record, cells
from nanprobe.incident.store import Found, find_incidents
from nanprobe.incident.workers import WORKERS, Worker, read_workers

_LONGEST_UPTIME = 1e10  # with the next, keeps a stranger's numbers within a float
_MOST_STEPS = 1 << 63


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
    """Find the folders with heartbeats, including those of hosts that never had an incident."""
    if root.name == WORKERS:
        yield root.absolute().parent
    for folder, children, _ in os.walk(root):
        if WORKERS in children:
            yield Path(folder).absolute()
        others = (name for name in children if str(Path(folder, name)) not in incidents)
        children[:] = [name for name in others if name != WORKERS]


@dataclass
class WorkerRun:
    """One start of one worker."""

    id: str
    rank: int
    host: str | None
    gpu: str | None
    started: float | None
    uptime: float = 0
    steps: int = 0
    served: int = 0  # healthy requests, each counted at every step
    exposure: Exposure = field(default_factory=dict)
    heartbeat: int | None = None

    @functools.cached_property
    def cells(self) -> list[Cell]:
        return list(cells(self.exposure))

    def update(self, uptime: float, steps: int, exposure: Exposure) -> None:
        """Keep the largest counts. They only grow, so those are the latest, whatever the clock."""
        self.uptime = max(self.uptime, min(uptime, _LONGEST_UPTIME))
        self.steps = max(self.steps, min(steps, _MOST_STEPS))
        if (count := served(exposure)) > self.served:
            self.served, self.exposure = count, exposure


def gather_fleet(records: Iterable[Record], heartbeats: Iterable[Worker]) -> dict[str, WorkerRun]:
    fleet: dict[str, WorkerRun] = {}
    for beat in heartbeats:
        started = max(min(beat.started, _LONGEST_UPTIME), 0)
        new = WorkerRun(beat.id, beat.rank, beat.host_id, beat.gpu_id, started)
        life = fleet.setdefault(beat.id, new)
        life.update(beat.heartbeat - beat.started, beat.steps, beat.exposure)
        life.heartbeat = max(life.heartbeat or 0, beat.heartbeat)
    for record in records:
        name, uptime = worker_of(record), uptime_at(record)
        host, gpu = (_text(record.environment.get(key)) for key in ("host_id", "gpu_id"))
        began = None if uptime is None else seconds(record.time) - uptime
        life = fleet.setdefault(name, WorkerRun(name, record.origin.rank, host, gpu, began))
        life.update(uptime or 0, record.step, record.exposure)
    return fleet


def worker_of(record: Record) -> str:
    return record.worker or record.id


def uptime_at(record: Record) -> float | None:
    uptime = record.environment.get("uptime_seconds")
    return uptime if isinstance(uptime, int | float) and 0 <= uptime < _LONGEST_UPTIME else None


def served(exposure: Exposure) -> int:
    counts = (by_size.values() for lengths in exposure.values() for by_size in lengths.values())
    return sum(count for values in counts for count in values if 0 < count < _MOST_STEPS)


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None
