"""The tracer: the calls that the serving thread makes, and the background threads behind them."""

import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import UNLIMITED, Buffers, site_words
from nanprobe.device.link import HostLink
from nanprobe.device.selftest import self_test
from nanprobe.diagnosis import WeightSearch
from nanprobe.engines.profile import words_of
from nanprobe.errors import NanprobeError, log
from nanprobe.incident.orders import Orders
from nanprobe.incident.record import Record, Unwatched
from nanprobe.incident.workers import Worker, WorkerState
from nanprobe.settings import Settings
from nanprobe.tracer.arming import Arming
from nanprobe.tracer.containment import Action, Containment
from nanprobe.tracer.coverage import Coverage, MissedSteps
from nanprobe.tracer.healthy.copies import HealthyCopies
from nanprobe.tracer.history import History
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.monitor import Monitor
from nanprobe.tracer.readback.reader import ExposureCounter, LedgerReader
from nanprobe.tracer.readback.ring import LedgerRing, Page
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Step, StepBatch, Ticket
from nanprobe.tracer.storage.outbox import Outbox
from nanprobe.tracer.threads import DiskWatch
from nanprobe.tracer.verdicts import LedgerCopies
from nanprobe.tracer.writer.incidents import IncidentWriter, SearchAdapters
from nanprobe.tracer.writer.ranks import OtherRanks
from nanprobe.tracer.writer.snapshots import SnapshotReader
from nanprobe.tracer.writer.thread import WriterThread
from nanprobe.tracer.writer.weights import WeightsBetween, search_weights

_NO_ROWS, _PAUSED = [0] * layout.SPACES, [layout.PAUSED] * layout.SPACES


class Tracer:
    """Traces one worker. No row is live before the first `begin`, so warm-up raises nothing."""

    def __init__(
        self,
        settings: Settings,
        link: HostLink,
        sites: Sequence[Site],
        rows: Sequence[int],
        identity: Identity,
        gaps: Sequence[Unwatched] = (),
        *,
        weights_between: WeightsBetween = lambda *_: (),
        search_adapters: SearchAdapters = lambda *_: WeightSearch([], []),
    ) -> None:
        """Start tracing. `rows` has each row space's size. DRAFT's also bounds the requests."""
        self_test(link, settings.kernels)
        self.sites, self._link = sites, link
        self.buffers = _allocate(settings, link.device, len(sites), rows)
        for index, site in enumerate(sites):
            site.bind(index, self.buffers)
            site.operation.load()
        self._steps = 0
        self._pooled_rows = rows[layout.POOLED] if any(site.feeds for site in sites) else 0
        self._open: tuple[Step, Page | None] | None = None
        self._has_begun = False  # since the last `confirm_step`
        self._restarted: list[str] = []  # since the last step that was traced
        # What the device was last told.
        self._is_paused = False
        self._ticket: Ticket | None = None
        self._muted: set[int] = set()
        self.background = Background(
            settings,
            link,
            self.buffers,
            sites,
            rows,
            identity,
            gaps,
            steps=lambda: self._steps,
            weights_between=weights_between,
            search_adapters=search_adapters,
        )
        self.coverage, self._readback = self.background.coverage, self.background.readback

    @property
    def incidents(self) -> list[Path]:
        return list(self.background.outbox.folders)

    def faults(self) -> list[tuple[Path, Record]]:
        """List the incidents that are no captures, oldest first. Call it after `flush`."""
        outbox = self.background.outbox
        found = ((x, outbox.record(x.name)) for x in self.incidents if outbox.holds(x.name))
        return [(folder, record) for folder, record in found if record.is_served_fault]

    @property
    def step(self) -> Step | None:
        """The open step. There is none while tracing is paused."""
        return self._open[0] if self._open else None

    def begin(
        self, batch: StepBatch, mapped_blocks: int = UNLIMITED, kv_lens: torch.Tensor | None = None
    ) -> None:
        """Open a step. Call it before each real forward, on the compute stream.

        Give `kv_lens`, as int32 on the device, if the batch's are only an upper bound.
        """
        self.end()
        self._steps += 1  # also while paused, since ranks are matched by their step numbers
        if not (opened := self._open_step(batch)):
            self._has_begun = self._is_paused
            return
        (step, page) = opened
        background = self.background
        now = time.monotonic()
        generation = background.arming.generation(now)
        step.ticket = background.healthy.tickets.current
        if step.ticket or background.arming.has_mutes:
            self._update_flags(step.ticket, page, now)
        ticket = step.ticket.number if step.ticket else 0
        self.buffers.begin(self._steps, generation, batch.live_rows(), mapped_blocks, ticket)
        if background.containment.is_on:  # then every bad row must be a hit, and none lasts
            step.restarted, self._restarted = self._restarted, []
        elif poisoned := background.reader.finder.poisoned_rows(batch):
            self.buffers.mark_poisoned(poisoned, page.tensor, page.words)
        if kv_lens is not None:
            self._readback.send_lengths(step, page, kv_lens)
        self._mark_pooled_rows()
        self._has_begun = True

    def begin_on_host(self, batch: StepBatch) -> None:
        """Open a step that the host scans. It leaves the ledger alone, unless a ticket is out."""
        if self._is_paused or self.background.is_paused or self.background.healthy.tickets.current:
            self.begin(batch)
            return
        self.end()
        self._steps += 1
        self._open = Step(self._steps, time.time(), self._link.epoch, batch), None

    def confirm_step(self) -> None:
        """Check that `begin` ran. Call it after each real forward, from an independent hook."""
        if not self._has_begun:
            self.background.missed.miss(self._steps, "a forward ran, and no step was opened for it")
        self._has_begun = False

    def idle(self, purpose: str = "dummy") -> None:
        """Open a step for a forward that serves no request. It has no live rows of its own."""
        self.end()
        if not (opened := self._open_step(StepBatch.empty(purpose))):
            return
        if not self._pooled_rows:
            self.buffers.begin(self._steps, 0, _NO_ROWS)
            return
        # This rank's experts still work for the other replicas.
        (step, page), arming, now = opened, self.background.arming, time.monotonic()
        generation = arming.generation(now)
        if arming.has_mutes:
            self._update_flags(None, page, now)
        self.buffers.begin(self._steps, generation, step.batch.live_rows())
        self._mark_pooled_rows()

    def _mark_pooled_rows(self) -> None:
        """Let a site that expects poison drop any pooled row that was bad when it arrived."""
        if self._pooled_rows:
            self.buffers.mark(layout.POOLED, 0, self._pooled_rows, layout.MARK_POISONED)

    def end(self) -> None:
        """Close the open step, if there is one. Call it after the step's last probe."""
        if self._open:
            sent, self._open = self._open, None
            try:
                self._readback.send(*sent)
            except Exception:
                self.background.missed.miss(self._steps, "a step's ledger could not be fetched")
                raise

    def send_ledger_before(self, stream: Any, spare: LedgerCopies | None) -> NDArray[np.int64]:
        """Send the open step's ledger, to be whole on the host before later work on `stream` is.

        If more probes follow in this step, give `spare` pages for a copy. Otherwise this closes
        the step, and its own copy serves: the ring reuses that page only many steps later.
        """
        assert self._open is not None
        page = self._open[1]
        assert page is not None
        if spare:
            page = spare.send()
        else:
            self.end()
        page.event.wait(stream)
        return page.words

    def _open_step(self, batch: StepBatch) -> tuple[Step, Page] | None:
        was_paused, self._is_paused = self._is_paused, self.background.is_paused
        if self._is_paused:
            if not was_paused:
                self.buffers.begin(self._steps, 0, _PAUSED)
        elif page := self._readback.reserve():
            self._open = opened = Step(self._steps, time.time(), self._link.epoch, batch), page
            return opened
        else:
            self.coverage.add_gap("some steps", "the device fell too far behind the host")
            self.buffers.begin(self._steps, 0, _NO_ROWS)
        return None

    def _update_flags(self, ticket: Ticket | None, page: Page, now: float) -> None:
        """Send the sites' flags if they changed. With no ticket, old wanted flags may stay."""
        has_changed = ticket is not None and ticket is not self._ticket
        for site, is_muted in self.background.arming.mute_changes(now):
            (self._muted.add if is_muted else self._muted.discard)(site)
            has_changed = True
        if has_changed:
            self._ticket, flags = ticket, [0] * len(self.sites)
            for site in self._muted:
                flags[site] = layout.MUTED
            for site, token in ticket.tokens.items() if ticket else ():
                flags[site] |= layout.WANTED | layout.ONE_REQUEST_WANTED * (token is None)
            self.buffers.set_flags(flags, page.tensor, page.words)

    def has_hit(self) -> bool:
        """Whether a probe has had a hit in the open step. It waits, so it is not for a server."""
        return bool(self._open and self._open[1] and self.buffers.ledger[layout.LAST_HIT])

    def note(self, event: str, detail: str = "") -> None:
        self.background.history.add_event(self._steps, event, detail)

    def ledger_copies(self, steps_in_flight: int) -> LedgerCopies:
        return LedgerCopies(self._link, self.buffers.ledger, steps_in_flight)

    def note_containment(self, action: Action) -> None:
        """Note what was done about a bad step. Call it before the step in which it takes effect."""
        self._restarted += action.outcomes
        self.background.containment.note_action(self._steps, action)

    def weights_will_change(self, event: str | None = None, detail: str = "") -> None:
        """Cancels the writer's reads of weights, now and for every step so far."""
        self._link.advance_epoch()
        if event:
            self.note(event, detail)

    def test_holding(self) -> None:
        """See that held operands can be scanned, and compile those kernels. For start-up only."""
        self_test(self._link, self.buffers.kernels, holds=True)

    def check_warm_up(self) -> None:
        """See that every probe ran. Waits for the device, so it is for start-up only."""
        words = site_words(self.buffers.ledger.cpu().numpy(), len(self.sites))
        # Warm-up need not sample, so the first real step vouches for those sites.
        excused = [site.space != layout.TOKENS for site in self.sites]
        self.coverage.check(words[:, layout.SITE_ORDER] + excused, step=None)
        self.mark_ready()

    def mark_ready(self) -> None:
        """End the start-up, where warm-up need not run every probe. The first step checks them."""
        self.background.is_ready = True

    def catch_up(self, timeout: float, *, for_device: bool) -> None:
        """Wait for the writer, if a step that has finished had a hit. Not for a server."""
        self._readback.wait(timeout if for_device else 0)
        if not self.background.writer.is_settled:
            self.background.writer.wait(timeout)

    def flush(self, timeout: float) -> None:
        """Wait until every step so far is read, and its incidents are on disk."""
        try:
            self.end()
        finally:  # on a dead device that raises, and the earlier steps matter all the more
            self.background.flush(timeout)

    def close(self, timeout: float, *, leaves_heartbeat: bool = True) -> None:
        try:
            self.flush(timeout)
        finally:
            for site in self.sites:
                site.bind(site.index, None)
            self.background.close(leaves_heartbeat=leaves_heartbeat)


def _allocate(settings: Settings, device: torch.device, sites: int, rows: Sequence[int]) -> Buffers:
    try:
        return Buffers(device, settings.kernels, sites, rows, settings.arena_size)
    except (RuntimeError, MemoryError) as error:
        raise NanprobeError(
            f"the arena of {settings.arena_size >> 20} MiB cannot be allocated on {device.type}. "
            f"Lower the setting arena_size. ({str(error).partition(chr(10))[0]})"
        ) from None


class Background:
    def __init__(
        self,
        settings: Settings,
        link: HostLink,
        buffers: Buffers,
        sites: Sequence[Site],
        rows: Sequence[int],
        identity: Identity,
        gaps: Sequence[Unwatched],
        *,
        steps: Callable[[], int],
        weights_between: WeightsBetween,
        search_adapters: SearchAdapters,
    ) -> None:
        self.is_ready = self.is_paused = False
        self._settings, self._sites, self._identity, self._steps = settings, sites, identity, steps
        self.coverage = Coverage(sites, gaps)
        self.history = History(settings.timeline_steps)
        self.missed = MissedSteps(self.history)
        self.arming, self.containment = Arming(settings.snapshot_interval), Containment()
        self._exposure, self._watch = ExposureCounter(), DiskWatch(settings.dir)
        self.outbox = Outbox(settings.dir, settings.disk_quota, self._watch)
        snapshots = SnapshotReader(buffers, link, self.arming)
        self._incidents = IncidentWriter(
            sites,
            identity,
            snapshots=snapshots,
            search_weights=functools.partial(search_weights, link, weights_between),
            search_adapters=search_adapters,
            outbox=self.outbox,
            ranks=OtherRanks(settings.dir, identity),
            unwatched=self.coverage.unwatched,
            exposure=self._exposure.table,
            containment=self.containment,
        )
        self.writer = writer = WriterThread(self._incidents, self.outbox, link, self.arming)
        self.healthy = HealthyCopies(settings, sites, snapshots, writer, self._incidents)
        self.reader = LedgerReader(
            sites,
            self.history,
            self.coverage,
            self._exposure,
            self.arming,
            writer,
            self.healthy,
            self.containment,
            words_of(identity.environment),
        )
        self.readback = LedgerRing(link, buffers.ledger, rows[layout.DRAFT], self._read, self._tick)
        self._monitor = Monitor(settings, self._watch, self.describe, self._news, self._obey)

    def flush(self, timeout: float) -> None:
        """Wait until every step that was sent is read, and its incidents are on disk."""
        deadline = time.monotonic() + timeout
        # The device gets only half, so that one that hangs leaves time for what is known.
        arrived = self.readback.wait(
            timeout / 2, then=lambda: self.reader.catch_up(now_or_never=True)
        )
        written = self.writer.wait(deadline - time.monotonic())
        if auditor := self.healthy.auditor:
            auditor.wait(deadline - time.monotonic())
            written = self.writer.wait(deadline - time.monotonic()) or written
        if not (arrived and written):
            log.warning("nanprobe: gave up waiting for the device or the disk after %g s.", timeout)

    def close(self, *, leaves_heartbeat: bool) -> None:
        self.readback.close()
        self.writer.close()
        if auditor := self.healthy.auditor:
            auditor.close()
        self._monitor.close(leaves_heartbeat=leaves_heartbeat)

    def describe(self) -> Worker:
        auditor, containment = self.healthy.auditor, self.containment
        is_suspended = containment.is_on and self.is_paused
        return self._identity.as_worker(
            self._settings,
            self._state(),
            steps=self._steps(),
            exposure=self._exposure.table(),
            sites=len(self._sites),
            unwatched=len(self.coverage.unwatched()),
            incidents=dict(self._incidents.counts.causes),
            repeats=self._incidents.counts.repeats,
            request_errors=self._incidents.counts.request_errors,
            unwritten=self.outbox.unwritten,
            is_writing=self.writer.is_writing,
            warnings=dict(self.reader.warnings.counts),
            audit=auditor.figures if auditor else None,
            answers=self.healthy.tickets.answers,
            contain="off" if is_suspended else containment.mode,
            contain_refusal="tracing is paused" if is_suspended else containment.refusal,
            contained=dict(containment.outcomes),
            poisoned=containment.is_poisoned,
        )

    def _read(self, step: Step, page: NDArray[np.int64]) -> None:
        try:
            self.reader.consume(step, page)
        except Exception:
            self.missed.miss(step.number, "a step's ledger could not be examined")
            raise
        if step.batch.purpose == "serving":
            self.missed.see(step.number)

    def _state(self) -> str:
        if self.missed.is_blind:  # also if the end of warm-up was never seen
            return WorkerState.BLIND
        if not self.is_ready:
            return WorkerState.STARTING
        if self.readback.is_device_dead or self.coverage.is_blind:
            return WorkerState.BLIND
        return WorkerState.PAUSED if self.is_paused else WorkerState.ARMED

    def _news(self) -> object:
        incidents = len(self.outbox.folders), self.outbox.unwritten, self.writer.is_writing
        poison = self.containment.mode, self.containment.refusal, self.containment.is_poisoned
        return self._state(), incidents, poison, self.healthy.tickets.answers

    def _obey(self, orders: Orders) -> None:
        if orders.is_paused != self.is_paused:
            self.is_paused = orders.is_paused
            self.history.add_event(self._steps(), "pause" if self.is_paused else "resume")
            verbs = "sees and contains" if self.containment.is_on else "sees"
            line = f"is paused, and {verbs} nothing until nanprobe resume"
            log.warning("nanprobe: tracing %s.", line if self.is_paused else "has resumed")
        mine = (item for item in orders.captures.items() if self._identity.id in item[1].workers)
        self.healthy.tickets.follow({token: order.site for token, order in mine})

    def _tick(self) -> None:
        self.reader.catch_up(now_or_never=False)
        self._watch.check(time.monotonic())
