"""The thread that keeps a worker's heartbeat file, and takes orders from the incident folder."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nanprobe.errors import log
from nanprobe.incident.orders import Orders, read_orders
from nanprobe.incident.workers import (
    HEARTBEAT_SECONDS,
    Worker,
    WorkerState,
    worker_path,
    write_marker,
    write_worker,
)
from nanprobe.settings import Settings
from nanprobe.tracer.storage import folder
from nanprobe.tracer.threads import DiskWatch, start_thread

_POLL_SECONDS = 0.25
_MEASURE_SECONDS = 60.0


class Monitor:
    def __init__(
        self,
        settings: Settings,
        watch: DiskWatch,
        describe: Callable[[], Worker],
        news: Callable[[], object] = lambda: None,
        obey: Callable[[Orders], None] = lambda _: None,
    ) -> None:
        """Start the thread. It polls `news`, and writes a heartbeat at once when that changes."""
        self._settings, self._watch = settings, watch
        self._describe, self._news, self._obey = describe, news, obey
        self._stop, self._leaves_heartbeat = threading.Event(), True
        self._told: object = None
        self._marker: Path | None = None
        self._next_beat = self._next_measure = 0.0
        self._used, self._is_failing = 0, False
        self._thread = start_thread("monitor", self._run)

    def close(self, *, leaves_heartbeat: bool) -> None:
        self._leaves_heartbeat = leaves_heartbeat
        self._stop.set()
        self._thread.join(timeout=1)

    def _run(self) -> None:
        while not self._stop.is_set():
            with self._watch.writing():
                self._poll(time.monotonic())
            self._stop.wait(_POLL_SECONDS)
        with contextlib.suppress(OSError):
            if self._leaves_heartbeat:  # triage still wants its healthy traffic
                self._beat(replace(self._describe(), state=WorkerState.STOPPED))
            else:
                (path := worker_path(self._settings.dir, self._describe().id)).unlink()
                path.parent.rmdir()

    def _poll(self, now: float) -> None:
        with contextlib.suppress(OSError):  # then the last orders stand
            self._obey(read_orders(self._settings.dir))
        if (news := self._news()) != self._told:
            self._told, self._next_beat, self._next_measure = news, now, now
        if now < self._next_beat:
            return
        self._next_beat = now + HEARTBEAT_SECONDS
        try:
            self._beat(self._describe())  # first, since a large folder takes a while to measure
            if now >= self._next_measure:
                self._next_measure, used = now + _MEASURE_SECONDS, self._used
                self._tidy()
                if self._used != used:
                    self._beat(self._describe())
        except OSError as error:
            if not self._is_failing:
                log.error(
                    "nanprobe: %s cannot be written (%s). Serving goes on, and incidents wait in "
                    "memory until it can.",
                    self._settings.dir,
                    error.strerror or error,
                )
            self._is_failing = True
        else:
            self._is_failing = False

    def _tidy(self) -> None:
        directory = self._settings.dir
        with contextlib.suppress(PermissionError):  # another user's server may share the folder
            folder.sweep(directory)
        self._used = folder.used_bytes(directory, folder.stored_incidents(directory))

    def _beat(self, worker: Worker) -> None:
        worker = replace(worker, disk_bytes=self._used, disk_quota=self._settings.disk_quota)
        old, self._marker = self._marker, None
        try:
            write_worker(self._settings.dir, replace(worker, heartbeat=int(time.time())))
        except OSError:
            with contextlib.suppress(OSError):
                self._marker = write_marker(self._settings.dir, worker)
            raise
        finally:
            if old and old != self._marker:
                old.unlink(missing_ok=True)
