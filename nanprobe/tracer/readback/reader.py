"""Reads each step's ledger once it has reached the host. Never touches the disk."""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import add_scans, site_words
from nanprobe.engines.profile import Words
from nanprobe.incident.record import Exposure
from nanprobe.tracer.arming import Arming
from nanprobe.tracer.containment import Containment
from nanprobe.tracer.coverage import Coverage
from nanprobe.tracer.healthy.copies import HealthyCopies
from nanprobe.tracer.history import FrozenHistory, History
from nanprobe.tracer.readback.early_warnings import EarlyWarnings
from nanprobe.tracer.readback.hits import HitFinder
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import HealthyCall, Hit, Step, StepBatch, Ticket
from nanprobe.tracer.writer.thread import WriterThread

# Healthy steps are digested in bulk, which costs a step far less.
_DIGEST_STEPS, _DIGEST_SECONDS = 64, 1.0
_PHASES = ("decode", "prefill")
_POWERS = 33  # 0, and every power of two in an int32


class ExposureCounter:
    def __init__(self) -> None:
        self._counts = np.zeros((len(_PHASES), _POWERS, _POWERS), np.int64)

    def add(self, batches: Sequence[StepBatch]) -> None:
        """Count many steps at once, since most of NumPy's cost is for each call."""
        sizes = np.array([len(batch.kv_lens) for batch in batches])
        phases = np.concatenate([batch.prefilling for batch in batches]).astype(np.intp)
        lengths = np.concatenate([batch.kv_lens for batch in batches])
        # A number's binary exponent is its count of bits.
        places = phases, np.frexp(lengths)[1], np.frexp(sizes)[1].repeat(sizes)
        cells = np.ravel_multi_index(places, self._counts.shape, mode="clip")
        self._counts += np.bincount(cells, minlength=self._counts.size).reshape(self._counts.shape)

    def table(self) -> Exposure:
        table: Exposure = {}
        for phase, length, size in np.argwhere(self._counts).tolist():
            by_size = table.setdefault(_PHASES[phase], {}).setdefault(str(1 << length >> 1), {})
            by_size[str(1 << size >> 1)] = int(self._counts[phase, length, size])
        return table


class LedgerReader:
    def __init__(
        self,
        sites: Sequence[Site],
        history: History,
        coverage: Coverage,
        exposure: ExposureCounter,
        arming: Arming,
        writer: WriterThread,
        healthy: HealthyCopies,
        containment: Containment,
        words: Words,
    ) -> None:
        self.finder = HitFinder(sites)
        self.warnings = EarlyWarnings(sites, history, words)
        self._sites, self._history, self._coverage = sites, history, coverage
        self._exposure, self._arming = exposure, arming
        self._writer, self._healthy, self._containment = writer, healthy, containment
        self._taken = self._latest_step = 0
        self._undigested: list[tuple[Step, NDArray[np.int64]]] = []

    def consume(self, step: Step, page: NDArray[np.int64]) -> None:
        words = site_words(page, len(self._sites))
        if step.scans:
            add_scans(words, step.scans)
        self._latest_step = step.number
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
            self._healthy.tickets.passed_over(ticket)
            return
        order, generation = words.item(index, layout.SITE_ORDER), page.item(layout.ARMED)
        call = HealthyCall(
            step, ticket.number, ticket.tokens[index], self._sites[index], order, generation
        )
        self._healthy.submit(call, self._frozen_history())

    def catch_up(self, *, now_or_never: bool) -> None:
        """Pass on containment's actions, and digest the healthy steps if that is due."""
        for last_step, action in self._containment.actions_due(self._latest_step):
            self._writer.submit_action(last_step, action)
        oldest = self._undigested[0][0].time if self._undigested else 0
        if now_or_never or not 0 <= time.time() - oldest < _DIGEST_SECONDS:
            self._digest()

    def _digest(self) -> None:
        if healthy := self._undigested:
            self._undigested = []
            steps = [step for step, _ in healthy]
            self._exposure.add([step.batch for step in steps])
            self.warnings.examine(steps, np.stack([w[:, layout.SITE_PEAK] for _, w in healthy]))

    def _examine(self, step: Step, page: NDArray[np.int64], words: NDArray[np.int64]) -> list[Hit]:
        is_serving = step.batch.purpose == "serving"
        null_block = self.finder.find_bad_null_block(step, words)
        # In a dummy step, it is among other replicas' rows.
        has_hit = bool(page[layout.LAST_HIT] or step.fault)
        if is_serving or null_block or has_hit:  # or dummy steps would crowd out the others
            self._history.add_step(step, words)
        if null_block:
            self._writer.submit_null_block(null_block, self._frozen_history())
        orders = words[:, layout.SITE_ORDER]
        if is_serving:
            self._coverage.check(orders, step.number)
        hits = self.finder.find(step, page, words) if is_serving or has_hit else []
        for hit in hits:
            self._writer.submit(hit, self._frozen_history)
            self._containment.on_hit(hit)
        if is_serving:
            self._healthy.after_step(orders)
        if is_serving and not has_hit:
            self._undigested.append((step, words))
            if len(self._undigested) >= _DIGEST_STEPS:
                self._digest()
        return hits

    def _frozen_history(self) -> FrozenHistory:
        self._digest()
        return self._history.freeze()
