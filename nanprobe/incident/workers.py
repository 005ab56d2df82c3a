"""Each worker's heartbeat file, from which `status`, the metrics and `triage` learn of it."""

import contextlib
import json
import re
import time
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum, auto
from pathlib import Path

from nanprobe.errors import IncidentError
from nanprobe.incident.decoding import decode, parse_json
from nanprobe.incident.files import replacing
from nanprobe.incident.record import Exposure
from nanprobe.incident.streams import open_on_disk, unreadable

WORKERS = ".workers"  # in the incident folder; each file in it is a worker's id, then .json
HEARTBEAT_SECONDS = 5
_SILENT_SECONDS = 60  # leaves room for a slow disk, and for clocks that differ
_LISTED_SECONDS = 24 * 3600
_MAX_BYTES = 1 << 20
# A full disk still takes an empty file. Its name has the worker's id, rank, start, state and
# server, and its time is the heartbeat.
MARKER = re.compile(r"([0-9a-f]{12})\.(\d{1,9})\.(\d{1,10})\.([a-z]+)\.([\w-]{0,64})\.full")
_POISONED = "poisoned"  # in a marker, for the state of an armed worker that is so


class WorkerState(StrEnum):
    STARTING = auto()
    ARMED = auto()
    PAUSED = auto()
    BLIND = auto()
    SILENT = auto()  # never written: a reader concludes it from an old heartbeat
    STOPPED = auto()


class AnswerState(StrEnum):
    WAITING = auto()
    PASSED_OVER = auto()  # steps have run since, and the site has not
    WRITING = auto()
    DONE = auto()
    NO_SITE = auto()
    FAILED = auto()


@dataclass(frozen=True)
class AuditFigures:
    audits: int = 0
    skipped: int = 0  # copies on which the reference could not run
    sites: int = 0  # that were audited at least once
    # Of the audit that came closest to its tolerance, or went furthest past it.
    worst_error: float = 0.0
    worst_tolerance: float = 0.0
    worst_site: str | None = None


@dataclass(frozen=True)
class Answer:
    """A worker's answer to a request for a capture."""

    state: str  # an `AnswerState`
    detail: str = ""  # when done, the incident's id


@dataclass(frozen=True)
class Worker:
    """A worker's heartbeat. Keys may be added, but never removed or redefined."""

    id: str  # new at every start; an incident's record has it as `worker`
    rank: int
    state: str  # a `WorkerState`
    started: int  # seconds since the Unix epoch
    heartbeat: int
    host_id: str | None = None
    gpu_id: str | None = None
    steps: int = 0
    exposure: Exposure = field(default_factory=dict)
    server_id: str = ""
    level: str = ""
    sites: int = 0
    unwatched: int = 0
    incidents: dict[str, int] = field(default_factory=dict)  # by cause
    repeats: int = 0
    request_errors: int = 0  # hits that a request's own parameters caused; not in the two above
    unwritten: int = 0  # incidents that the folder could not take, or not whole
    is_writing: bool = False  # an incident, which a kill would cut short
    warnings: dict[str, int] = field(default_factory=dict)  # by kind
    audit: AuditFigures | None = None
    disk_bytes: int = 0  # of the whole folder
    disk_quota: int = 0
    answers: dict[str, Answer] = field(default_factory=dict)
    can_write: bool = True  # if not, only `state`, `poisoned` and `heartbeat` are up to date
    contain: str = "off"  # the setting, as it is in force
    contain_refusal: str = ""  # why it is off, though it was set
    contained: dict[str, int] = field(default_factory=dict)  # requests, by outcome
    poisoned: bool = False  # requests are reading bad KV blocks

    def state_at(self, now: float) -> str:
        """Give the state, or `silent` if the heartbeat is old. A killed worker cannot say so."""
        is_silent = self.state != WorkerState.STOPPED and now - self.heartbeat > _SILENT_SECONDS
        return WorkerState.SILENT if is_silent else self.state

    def is_running(self, now: float) -> bool:
        return self.state_at(now) not in (WorkerState.SILENT, WorkerState.STOPPED)

    def is_poisoned(self, now: float) -> bool:
        return self.poisoned and self.is_running(now)

    def is_listed(self, now: float) -> bool:
        """Whether `status` lists this worker by default, as one that is not from an earlier run."""
        return self.state != WorkerState.STOPPED and now - self.heartbeat < _LISTED_SECONDS


def worker_path(directory: Path, worker_id: str) -> Path:
    return directory / WORKERS / f"{worker_id}.json"


def write_worker(directory: Path, worker: Worker) -> None:
    path = worker_path(directory, worker.id)
    for folder in (directory, path.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, durable=False) as temporary:
        temporary.write_text(json.dumps(asdict(worker), allow_nan=False), encoding="utf-8")


def write_marker(directory: Path, worker: Worker) -> Path:
    """Leave an empty file in place of a heartbeat that the disk has no room for."""
    server = worker.server_id if re.fullmatch(r"[\w-]{0,64}", worker.server_id) else ""
    state = _POISONED if worker.poisoned and worker.state == WorkerState.ARMED else worker.state
    name = f"{worker.id}.{worker.rank}.{worker.started}.{state}.{server}.full"
    (path := directory / WORKERS / name).touch(0o600)
    return path


def heartbeat_files(directory: Path) -> list[Path]:
    """List the heartbeats, and then the markers."""
    paths = list((directory / WORKERS).iterdir())
    markers = [path for path in paths if MARKER.fullmatch(path.name)]
    return [path for path in paths if path.suffix == ".json"] + markers


def updated(known: Worker | None, news: Worker) -> Worker:
    """Apply a heartbeat or a marker to what is known. A marker has no counts of its own."""
    if news.can_write or known is None or known.id != news.id:
        return news
    if news.heartbeat < known.heartbeat:
        return known
    return replace(
        known, state=news.state, poisoned=news.poisoned, heartbeat=news.heartbeat, can_write=False
    )


def is_running(directory: Path, worker_id: str) -> bool:
    """Whether this worker has a fresh heartbeat in the folder."""
    with contextlib.suppress(IncidentError):
        workers, now = read_workers(directory)[0], time.time()
        return any(each.id == worker_id and each.is_running(now) for each in workers)
    return False


def read_worker(path: Path) -> Worker:
    if marker := MARKER.fullmatch(path.name):
        name, rank, started, state, server = marker.groups()
        try:
            now = int(path.stat().st_mtime)
        except OSError as error:
            raise unreadable(error) from None
        worker = Worker(
            name, int(rank), state, int(started), now, server_id=server, can_write=False
        )
        return (
            replace(worker, state=WorkerState.ARMED, poisoned=True)
            if state == _POISONED
            else worker
        )
    with open_on_disk(path) as stream:
        text = stream.read_all(_MAX_BYTES)
    worker = decode(Worker, parse_json(text, str(path)), str(path))
    if not all(0 <= each < 1 << 36 for each in (worker.started, worker.heartbeat)):
        raise IncidentError(f"{path} is damaged: a time is out of range.")
    return worker


def read_workers(directory: Path) -> tuple[list[Worker], list[str]]:
    """Read the heartbeats, oldest first, and say why each damaged one was skipped."""
    workers: dict[str, Worker] = {}
    skipped = []
    try:
        paths = heartbeat_files(directory)
    except FileNotFoundError:
        paths = []
    except OSError as error:
        raise IncidentError(
            f"{directory} cannot be read as an incident folder ({error.strerror}). "
            "Give the folder that NANPROBE_DIR names, and run as the server's user."
        ) from None
    for path in paths:
        try:
            worker = read_worker(path)
            workers[worker.id] = updated(workers.get(worker.id), worker)
        except IncidentError as error:
            skipped.append(str(error))
    return sorted(workers.values(), key=lambda each: (each.started, each.rank)), skipped
