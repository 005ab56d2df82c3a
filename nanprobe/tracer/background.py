"""All that happens away from the serving thread, wired together."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import Buffers
from nanprobe.device.link import Link
from nanprobe.errors import log
from nanprobe.incident.orders import Orders
from nanprobe.incident.record import Unwatched
from nanprobe.incident.workers import Worker
from nanprobe.settings import Settings
from nanprobe.tracer.arming import Arming
from nanprobe.tracer.borrowing import Borrowing
from nanprobe.tracer.coverage import Coverage
from nanprobe.tracer.drafts import Drafts
from nanprobe.tracer.examiner import Examiner
from nanprobe.tracer.exposure import ExposureCounter
from nanprobe.tracer.history import History
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.missed_steps import MissedSteps
from nanprobe.tracer.monitor import Monitor
from nanprobe.tracer.readback import Readback
from nanprobe.tracer.recorder import Recorder
from nanprobe.tracer.shelf import Shelf
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Step
from nanprobe.tracer.threads import DiskWatch
from nanprobe.tracer.writer import Writer


class Background:
    def __init__(
        self,
        settings: Settings,
        link: Link,
        buffers: Buffers,
        sites: Sequence[Site],
        rows: Sequence[int],
        identity: Identity,
        gaps: Sequence[Unwatched],
        steps: Callable[[], int],
    ) -> None:
        self.is_ready = self.is_paused = False
        self._settings, self._sites, self._identity, self._steps = settings, sites, identity, steps
        self.coverage = Coverage(sites, gaps)
        self.history = History(settings.timeline_steps)
        self.missed = MissedSteps(self.history)
        self.arming = Arming(settings.snapshot_interval)
        self._exposure, self._watch = ExposureCounter(), DiskWatch(settings.dir)
        self.shelf = Shelf(settings.dir, settings.disk_quota, self._watch)
        drafts = Drafts(sites, identity, self.coverage.unwatched, self._exposure.table)
        self._recorder = recorder = Recorder(self.shelf, sites, drafts)
        self.writer = writer = Writer(recorder, self.shelf, link, buffers.arena, self.arming)
        self.borrowing = Borrowing(settings, sites, buffers, link, writer, recorder)
        self.examiner = Examiner(
            sites, self.history, self.coverage, self._exposure, self.arming, writer, self.borrowing
        )
        self.readback = Readback(link, buffers.ledger, rows[layout.DRAFT], self._read, self._tick)
        self._monitor = Monitor(settings, self._watch, self.describe, self._news, self._obey)

    def flush(self, timeout: float) -> None:
        """Wait until every step that was sent is read, and its incidents are on disk."""
        deadline = time.monotonic() + timeout
        # The device gets only half, so that one that hangs leaves time for what is known.
        arrived = self.readback.wait(timeout / 2, then=self.examiner.digest)
        written = self.writer.wait(deadline - time.monotonic())
        if auditor := self.borrowing.auditor:
            auditor.wait(deadline - time.monotonic())
            written = self.writer.wait(deadline - time.monotonic()) or written
        if not (arrived and written):
            log.warning("nanprobe: gave up waiting for the device or the disk after %g s.", timeout)

    def close(self, *, leaves_heartbeat: bool) -> None:
        self.readback.close()
        self.writer.close()
        if auditor := self.borrowing.auditor:
            auditor.close()
        self._monitor.close(leaves_heartbeat=leaves_heartbeat)

    def describe(self) -> Worker:
        auditor = self.borrowing.auditor
        return self._identity.as_worker(
            self._settings,
            self._state(),
            steps=self._steps(),
            exposure=self._exposure.table(),
            sites=len(self._sites),
            unwatched=len(self.coverage.unwatched()),
            incidents=dict(self._recorder.causes),
            repeats=self._recorder.repeats,
            unwritten=self.shelf.unwritten,
            is_writing=self.writer.is_writing,
            warnings=dict(self.examiner.warnings.counts),
            audit=auditor.figures if auditor else None,
            answers=self.borrowing.tickets.answers,
        )

    def _read(self, step: Step, page: NDArray[np.int64]) -> None:
        try:
            self.examiner.consume(step, page)
        except Exception:
            self.missed.miss(step.number, "a step's ledger could not be examined")
            raise
        if step.batch.purpose == "serving":
            self.missed.see(step.number)

    def _state(self) -> str:
        if self.missed.is_blind:  # also if the end of warm-up was never seen
            return "blind"
        if not self.is_ready:
            return "starting"
        if self.readback.is_device_dead or self.coverage.is_blind:
            return "blind"
        return "paused" if self.is_paused else "armed"

    def _news(self) -> object:
        incidents = len(self.shelf.folders), self.shelf.unwritten, self.writer.is_writing
        return self._state(), incidents, self.borrowing.tickets.answers

    def _obey(self, orders: Orders) -> None:
        if orders.is_paused != self.is_paused:
            self.is_paused = orders.is_paused
            self.history.add_event(self._steps(), "pause" if self.is_paused else "resume")
            line = "is paused, and sees nothing until nanprobe resume"
            log.warning("nanprobe: tracing %s.", line if self.is_paused else "has resumed")
        mine = (item for item in orders.captures.items() if self._identity.id in item[1].workers)
        self.borrowing.tickets.follow({token: order.site for token, order in mine})

    def _tick(self) -> None:
        self.examiner.digest_if_due()
        self._watch.check(time.monotonic())
