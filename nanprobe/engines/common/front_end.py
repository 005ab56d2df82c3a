"""What runs in a server's front end: the metrics, and the wait for incidents at shutdown.

Workers are other processes, and engines carry no plugin's figures from them to the API server.
So both parts read the workers' heartbeat files.
"""

import contextlib
import threading
import time
import weakref
from dataclasses import replace
from pathlib import Path

from prometheus_client import REGISTRY, CollectorRegistry, multiprocess
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from nanprobe.errors import IncidentError, log, log_failure
from nanprobe.incident.metrics import families
from nanprobe.incident.workers import (
    Worker,
    WorkerState,
    heartbeat_files,
    read_worker,
    updated,
    write_worker,
)

_READ_SECONDS = 0.1  # the caller may be the event loop that streams every reply
_NEWS_SECONDS = 0.4  # from a bad step's end to the heartbeat that tells of it
_WRITE_SECONDS = 10.0


class OwnWorkers:
    def __init__(self, directory: Path, server_id: str) -> None:
        self._directory, self._server_id = directory, server_id
        self._by_rank: dict[int, Worker] = {}
        self._others: set[Path] = set()  # the files of other servers, and of earlier runs
        self._reader: threading.Thread | None = None
        self._waited: weakref.WeakSet[object] = weakref.WeakSet()

    def latest(self) -> list[Worker]:
        """Return this server's workers. If the disk hangs, return the last that were read."""
        if not (self._reader and self._reader.is_alive()):
            reader = threading.Thread(target=self._read, name="nanprobe-workers", daemon=True)
            reader.start()
            self._reader = reader
            reader.join(_READ_SECONDS)
        return list(self._by_rank.values())

    def await_incidents(self, engines: object, *_: object, **__: object) -> None:
        """Give workers time to finish their incidents, before the engine is killed."""
        if engines in self._waited:  # an engine may shut them down more than once
            return
        self._waited.add(engines)
        self.latest()  # the first read is the slow one
        time.sleep(_NEWS_SECONDS)
        if self._is_writing():
            log.warning("nanprobe: waiting up to %g s for an incident's files.", _WRITE_SECONDS)
            deadline = time.monotonic() + _WRITE_SECONDS
            while self._is_writing() and time.monotonic() < deadline:
                time.sleep(_READ_SECONDS)

    def mark_stopped(self, *_: object, **__: object) -> None:
        """Say that this host's workers have stopped. They are often killed before they can."""
        from nanprobe.tracer.identity import host_id

        def mark() -> None:
            self._read()
            for worker in self._by_rank.values():
                if worker.state != WorkerState.STOPPED and worker.host_id == host_id():
                    with contextlib.suppress(OSError):
                        stopped = replace(worker, state=WorkerState.STOPPED, is_writing=False)
                        write_worker(self._directory, stopped)

        (thread := threading.Thread(target=mark, name="nanprobe-stop", daemon=True)).start()
        thread.join(1)  # a hung disk must not hold up the exit

    def _is_writing(self) -> bool:
        now = time.time()
        return any(each.is_writing and each.is_running(now) for each in self.latest())

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            paths = heartbeat_files(self._directory)
            self._others &= set(paths)
            for path in [each for each in paths if each not in self._others]:
                with contextlib.suppress(IncidentError):
                    self._note(path, read_worker(path))

    def _note(self, path: Path, worker: Worker) -> None:
        known = self._by_rank.get(worker.rank, worker)
        if worker.server_id != self._server_id or worker.started < known.started:
            self._others.add(path)
        else:
            self._by_rank = self._by_rank | {worker.rank: updated(known, worker)}


def add_metrics(workers: OwnWorkers) -> None:
    """Register the workers' metrics. That costs nothing until /metrics is read."""
    from nanprobe.engines.common.patching import observe  # and so torch, which `Heartbeats` lacks

    collector = Heartbeats(workers)

    def add(
        _: None, __: object, registry: CollectorRegistry | None, *___: object, **____: object
    ) -> None:
        if registry:
            registry.register(collector)

    REGISTRY.register(collector)
    # With several API servers, or PROMETHEUS_MULTIPROC_DIR, an engine serves its own registry.
    observe(multiprocess.MultiProcessCollector, "__init__", after=add)


class Heartbeats(Collector):
    def __init__(self, workers: OwnWorkers) -> None:
        self._workers = workers

    def describe(self) -> list[Metric]:
        """Describe no metric, or the registry would collect them all when this is registered."""
        return []

    def collect(self) -> list[Metric]:
        try:
            return list(families(self._workers.latest(), time.time()))
        except Exception:
            log_failure("collecting metrics")
            return []
