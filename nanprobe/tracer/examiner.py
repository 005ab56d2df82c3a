"""Reads each step's ledger once it has reached the host. Never touches the disk."""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import site_words
from nanprobe.tracer.arming import Arming
from nanprobe.tracer.borrowing import Borrowing
from nanprobe.tracer.coverage import Coverage
from nanprobe.tracer.early_warnings import EarlyWarnings
from nanprobe.tracer.exposure import ExposureCounter
from nanprobe.tracer.history import History, Past
from nanprobe.tracer.hits import HitFinder
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Borrowed, Hit, Step, Ticket
from nanprobe.tracer.writer import Writer

# Healthy steps are digested in bulk, which costs a step far less.
_DIGEST_STEPS, _DIGEST_SECONDS = 64, 1.0


class Examiner:
    def __init__(
        self,
        sites: Sequence[Site],
        history: History,
        coverage: Coverage,
        exposure: ExposureCounter,
        arming: Arming,
        writer: Writer,
        borrowing: Borrowing,
    ) -> None:
        self.finder = HitFinder(sites)
        self.warnings = EarlyWarnings(sites, history)
        self._sites, self._history, self._coverage = sites, history, coverage
        self._exposure, self._arming = exposure, arming
        self._writer, self._borrowing = writer, borrowing
        self._taken = 0
        self._healthy: list[tuple[Step, NDArray[np.int64]]] = []

    def consume(self, step: Step, page: NDArray[np.int64]) -> None:
        words = site_words(page, len(self._sites))
        hits: list[Hit] = []
        try:
            hits = self._examine(step, page, words)
        finally:
            if (taken := page.item(layout.TAKEN)) != self._taken:
                self._taken = taken
                # In a step that went unread, say. Nobody else would ever give the arena back.
                if all(hit.ledger.generation != taken for hit in hits):
                    self._arming.drained(taken)
            if step.ticket:
                self._follow_ticket(step, step.ticket, page, words)

    def _follow_ticket(
        self, step: Step, ticket: Ticket, page: NDArray[np.int64], words: NDArray[np.int64]
    ) -> None:
        if (index := page.item(layout.REDEEMED) - 1) < 0:
            self._borrowing.tickets.passed_over(ticket)
            return
        order, generation = words.item(index, layout.SITE_ORDER), page.item(layout.ARMED)
        call = Borrowed(
            step, ticket.number, ticket.tokens[index], self._sites[index], order, generation
        )
        self._borrowing.submit(call, self._past())

    def digest_if_due(self) -> None:
        if self._healthy and not 0 <= time.time() - self._healthy[0][0].time < _DIGEST_SECONDS:
            self.digest()

    def digest(self) -> None:
        if healthy := self._healthy:
            self._healthy = []
            steps = [step for step, _ in healthy]
            self._exposure.add([step.batch for step in steps])
            self.warnings.examine(steps, np.stack([w[:, layout.SITE_PEAK] for _, w in healthy]))

    def _examine(self, step: Step, page: NDArray[np.int64], words: NDArray[np.int64]) -> list[Hit]:
        is_serving = step.batch.purpose == "serving"
        hazard = self.finder.find_hazard(step, words)
        if is_serving or hazard:  # an idle rank's dummy steps would crowd out all the others
            self._history.add_step(step, words)
        if hazard:
            self._writer.submit_hazard(hazard, self._past())
        if not is_serving:
            return []
        orders = words[:, layout.SITE_ORDER]
        self._coverage.check(orders, step.number)
        for hit in (hits := self.finder.find(step, page, words)):
            self._writer.submit(hit, self._past)
        self._borrowing.after_step(orders)
        if not page[layout.LAST_HIT]:
            self._healthy.append((step, words))
            if len(self._healthy) >= _DIGEST_STEPS:
                self.digest()
        return hits

    def _past(self) -> Past:
        self.digest()
        return self._history.freeze()
