"""The workers, each once and at its latest, from their heartbeats and their incidents."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from nanprobe.incident.exposure import Cell, Exposure, cells
from nanprobe.incident.record import Record
from nanprobe.incident.workers import Worker
from nanprobe.triage.ranks import seconds

_LONGEST_UPTIME = 1e10  # with the next, keeps a stranger's numbers within a float
_MOST_STEPS = 1 << 63


@dataclass
class Life:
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
        """The counts only grow, so the largest are the latest, whatever the clocks said."""
        self.uptime = max(self.uptime, min(uptime, _LONGEST_UPTIME))
        self.steps = max(self.steps, min(steps, _MOST_STEPS))
        if (count := served(exposure)) > self.served:
            self.served, self.exposure = count, exposure


def gather_fleet(records: Iterable[Record], heartbeats: Iterable[Worker]) -> dict[str, Life]:
    fleet: dict[str, Life] = {}
    for beat in heartbeats:
        started = max(min(beat.started, _LONGEST_UPTIME), 0)
        new = Life(beat.id, beat.rank, beat.host_id, beat.gpu_id, started)
        life = fleet.setdefault(beat.id, new)
        life.update(beat.heartbeat - beat.started, beat.steps, beat.exposure)
        life.heartbeat = max(life.heartbeat or 0, beat.heartbeat)
    for record in records:
        name, uptime = worker_of(record), uptime_at(record)
        host, gpu = (_text(record.environment.get(key)) for key in ("host_id", "gpu_id"))
        began = None if uptime is None else seconds(record.time) - uptime
        life = fleet.setdefault(name, Life(name, record.origin.rank, host, gpu, began))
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
