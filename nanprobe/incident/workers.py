"""Each worker's heartbeat file, from which `status`, the metrics and `triage` learn of it."""

from dataclasses import dataclass, field
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident.decoding import decode, parse_json
from nanprobe.incident.exposure import Exposure

WORKERS = ".workers"  # in the incident folder; each file in it is a worker's id, then .json
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Worker:
    """Keys may be added; none may be removed or change its meaning."""

    id: str  # new at every start; an incident's record has it as `worker`
    rank: int
    state: str  # starting, armed, paused, blind or stopped
    started: int  # seconds since the Unix epoch
    heartbeat: int
    host_id: str | None = None
    gpu_id: str | None = None
    steps: int = 0
    exposure: Exposure = field(default_factory=dict)


def read_worker(path: Path) -> Worker:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES)
    except OSError as error:
        raise IncidentError(f"{path} cannot be read ({error.strerror}).") from None
    return decode(Worker, parse_json(text, str(path)), str(path))
