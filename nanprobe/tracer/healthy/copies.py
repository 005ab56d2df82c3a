"""Follows a healthy call from its ticket to an incident, or to the audit's verdict."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nanprobe.errors import log_failure
from nanprobe.incident.workers import Answer, AnswerState
from nanprobe.settings import Settings
from nanprobe.tracer.healthy.audit import Auditor
from nanprobe.tracer.healthy.tickets import Tickets
from nanprobe.tracer.history import FrozenHistory
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import HealthyCall
from nanprobe.tracer.writer.incidents import IncidentWriter
from nanprobe.tracer.writer.snapshots import SnapshotReader
from nanprobe.tracer.writer.thread import WriterThread

# The rows whose weights are read. Each may bring several experts.
_AUDITED_ROWS, _CAPTURED_ROWS = 4, 64


class HealthyCopies:
    def __init__(
        self,
        settings: Settings,
        sites: Sequence[Site],
        snapshots: SnapshotReader,
        writer: WriterThread,
        incidents: IncidentWriter,
    ) -> None:
        self._snapshots, self._writer, self._incidents = snapshots, writer, incidents
        self.auditor = None
        if settings.audit:
            self.auditor = Auditor(sites, settings, on_rest=lambda: self.tickets.refresh())
        self.tickets: Tickets = Tickets(
            sites, self.auditor.schedule.wanted if self.auditor else frozenset
        )

    def after_step(self, orders: NDArray[np.int64]) -> None:
        if self.auditor and self.auditor.schedule.after_step(orders):
            self.tickets.refresh()

    def submit(self, call: HealthyCall, history: FrozenHistory) -> None:
        self.tickets.spend(call)
        if call.token is not None:
            self._writer.do(lambda: self._capture(call, history))
        elif auditor := self.auditor:
            auditor.schedule.took(call.site.index)
            self._writer.do(lambda: self._audit(auditor, call, history))

    def _capture(self, call: HealthyCall, history: FrozenHistory) -> None:
        answer: Answer | None = Answer(AnswerState.FAILED)
        try:
            if not (saved := self._snapshots.read_healthy(call, _CAPTURED_ROWS)):
                answer = None  # a hit took the arena
            elif folder := self._incidents.write_capture(call, saved, history):
                answer = Answer(AnswerState.DONE, folder.name)
        finally:
            self.tickets.renew(call, answer)

    def _audit(self, auditor: Auditor, call: HealthyCall, history: FrozenHistory) -> None:
        started, saved = time.thread_time(), None

        def report(rows: list[int], why: str) -> None:
            assert saved is not None
            found = replace(saved, snapshot=replace(saved.snapshot, bad_rows=rows))
            self._writer.do(lambda: self._incidents.write_mismatch(call, found, history, why))

        try:
            saved = self._snapshots.read_healthy(call, _AUDITED_ROWS)
        except Exception:
            log_failure("reading an audit's copy")
        finally:
            self.tickets.renew(call, None)
            auditor.submit(saved, time.thread_time() - started, report)
