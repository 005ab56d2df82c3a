"""Follows a healthy call from its ticket to an incident, or to the audit's verdict."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nanprobe.device.arena import drain_borrowed
from nanprobe.device.ledger import Buffers
from nanprobe.device.link import Link
from nanprobe.errors import log_failure
from nanprobe.incident.workers import Answer
from nanprobe.settings import Settings
from nanprobe.tracer.auditor import Auditor
from nanprobe.tracer.evidence import Evidence, gather_healthy
from nanprobe.tracer.history import Past
from nanprobe.tracer.recorder import Recorder
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Borrowed
from nanprobe.tracer.tickets import Tickets
from nanprobe.tracer.writer import Writer

# The rows whose weights are read. Each may bring several experts.
_AUDITED_ROWS, _CAPTURED_ROWS = 4, 64


class Borrowing:
    def __init__(
        self,
        settings: Settings,
        sites: Sequence[Site],
        buffers: Buffers,
        link: Link,
        writer: Writer,
        recorder: Recorder,
    ) -> None:
        self._buffers, self._link, self._writer, self._recorder = buffers, link, writer, recorder
        self.auditor = None
        if settings.audit:
            self.auditor = Auditor(sites, settings, on_rest=lambda: self.tickets.refresh())
        self.tickets: Tickets = Tickets(
            sites, self.auditor.rotation.wanted if self.auditor else frozenset
        )

    def after_step(self, orders: NDArray[np.int64]) -> None:
        if self.auditor and self.auditor.rotation.after_step(orders):
            self.tickets.refresh()

    def submit(self, call: Borrowed, past: Past) -> None:
        self.tickets.spend(call)
        if call.token is not None:
            self._writer.do(lambda: self._capture(call, past))
        elif auditor := self.auditor:
            auditor.rotation.took(call.site.index)
            self._writer.do(lambda: self._audit(auditor, call, past))

    def _capture(self, call: Borrowed, past: Past) -> None:
        answer: Answer | None = Answer("failed")
        try:
            if not (evidence := self._read(call, _CAPTURED_ROWS)):
                answer = None  # a hit took the arena
            elif folder := self._recorder.record_capture(call, evidence, past):
                answer = Answer("done", folder.name)
        finally:
            self.tickets.renew(call, answer)

    def _audit(self, auditor: Auditor, call: Borrowed, past: Past) -> None:
        started, evidence = time.thread_time(), None

        def report(rows: list[int], why: str) -> None:
            assert evidence is not None
            found = replace(evidence, snapshot=replace(evidence.snapshot, bad_rows=rows))
            self._writer.do(lambda: self._recorder.record_mismatch(call, found, past, why))

        try:
            evidence = self._read(call, _AUDITED_ROWS)
        except Exception:
            log_failure("reading an audit's copy")
        finally:
            self.tickets.renew(call, None)
            auditor.submit(evidence, time.thread_time() - started, report)

    def _read(self, call: Borrowed, rows: int) -> Evidence | None:
        capture = drain_borrowed(self._buffers, self._link, call.site.operands, call.generation)
        budget = self._buffers.arena.nbytes
        return gather_healthy(call, capture, rows, self._link, budget) if capture else None
