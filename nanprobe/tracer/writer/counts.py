"""Counts each fault once, on the rank where it began, for `status` and the metrics."""

import time
from collections import Counter

from nanprobe.errors import log_failure
from nanprobe.incident import Cause
from nanprobe.incident.ranks import SECOND_HAND
from nanprobe.incident.record import Record
from nanprobe.tracer.storage.outbox import Outbox
from nanprobe.tracer.threads import short_gil_turns
from nanprobe.tracer.writer.ranks import OtherRanks, Verdict

_PATIENCE_SECONDS = 2.0  # for the other ranks' records. A rank that saw nothing writes none


class Counts:
    def __init__(self, outbox: Outbox, ranks: OtherRanks) -> None:
        self.causes: Counter[str] = Counter()
        self.repeats = 0
        self.request_errors = 0  # incidents and repeats that are no fault of the server
        self._outbox, self._ranks = outbox, ranks
        self._waiting: dict[
            str, float
        ] = {}  # incidents whose origin is not known yet, and until when
        self._others: set[str] = set()  # incidents that another rank counts

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def add_incident(self, record: Record) -> None:
        """Call it before the incident is published, so that a victim's log line can wait."""
        if not self._ranks.count or record.cause == Cause.MANUAL:
            self._count(record, 0)
            return
        self._waiting[record.id] = time.monotonic() + _PATIENCE_SECONDS
        if record.cause in SECOND_HAND:
            self._outbox.hold_log_line(record.id)

    def add_repeats(self, record: Record, count: int) -> bool:
        """Count these repeats, and return True, unless that is or may be another rank's job."""
        if record.id in self._waiting or record.id in self._others:
            return False
        if record.by_request:
            self.request_errors += count
        else:
            self.repeats += count
        return True

    def settle(self, *, now_or_never: bool) -> None:
        """Count the incidents whose origin is known by now. With `now_or_never`, wait for all."""
        while True:
            for name, deadline in list(self._waiting.items()):
                self._settle(name, is_late=time.monotonic() > deadline)
            if not (now_or_never and self._waiting):
                return
            time.sleep(0.05)

    @short_gil_turns()
    def _settle(self, name: str, *, is_late: bool) -> None:
        try:
            record = self._outbox.record(name)
        except KeyError:  # its folder was removed meanwhile
            del self._waiting[name]
            return
        try:
            verdict = self._ranks.origin_of(record)
        except Exception:  # then counting it twice is better than not at all
            log_failure("reading the other ranks' incidents")
            verdict = Verdict(record, is_final=False)
        if not (verdict.is_final or is_late):
            return
        del self._waiting[name]
        self._outbox.release_log_line(name, verdict.origin, may_be_victim=not verdict.is_final)
        if verdict.origin is record:
            self._count(record, record.repeats.count)
        else:
            self._others.add(name)

    def _count(self, record: Record, repeats: int) -> None:
        if record.by_request:
            self.request_errors += 1
        else:
            self.causes[record.cause] += 1
        self.add_repeats(record, repeats)
