"""The tracer: what the serving thread calls. Between `begin` and `end` it never waits."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import UNLIMITED, Buffers, site_words
from nanprobe.device.link import Link
from nanprobe.device.selftest import self_test
from nanprobe.errors import log
from nanprobe.incident.record import Unwatched
from nanprobe.settings import Settings
from nanprobe.tracer.arming import Arming
from nanprobe.tracer.coverage import Coverage
from nanprobe.tracer.drafts import Drafts, Identity
from nanprobe.tracer.history import History
from nanprobe.tracer.hits import HitFinder
from nanprobe.tracer.readback import Page, Readback
from nanprobe.tracer.recorder import Recorder
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Step, StepBatch
from nanprobe.tracer.writer import Writer


class Tracer:
    """Until the first `begin` no row is live, so profiling, warm-up and capture raise nothing."""

    def __init__(
        self,
        settings: Settings,
        link: Link,
        sites: Sequence[Site],
        rows: Sequence[int],
        identity: Identity,
        gaps: Sequence[Unwatched] = (),
    ) -> None:
        """`rows` is the most rows in each row space. That of DRAFT is also the most requests."""
        self_test(link, settings.kernels)
        self.sites, self._link = sites, link
        self._buffers = Buffers(
            link.device, settings.kernels, len(sites), rows, settings.arena_size
        )
        for index, site in enumerate(sites):
            site.bind(index, self._buffers)
        self.coverage = Coverage(sites, gaps)
        self._history = History(settings.timeline_steps)
        self._finder = HitFinder(sites)
        self._arming = Arming(settings.snapshot_interval)
        drafts = Drafts(sites, identity, self.coverage.unwatched)
        self._recorder = Recorder(settings.dir, sites, drafts)
        self._writer = Writer(self._recorder, link, self._buffers.arena, self._arming)
        self._readback = Readback(link, self._buffers.ledger, rows[layout.DRAFT], self._consume)
        self._steps, self._flags = 0, [0] * len(sites)
        self._open: tuple[Step, Page] | None = None

    @property
    def incidents(self) -> list[Path]:
        return list(self._recorder.folders)

    def begin(
        self, batch: StepBatch, mapped_slots: int = UNLIMITED, kv_lens: torch.Tensor | None = None
    ) -> None:
        """Call before each real forward, on the compute stream.

        Give `kv_lens`, as int32 on the device, if the batch's are only an upper bound.
        """
        self.end()
        self._steps += 1
        if not (opened := self._open_step(batch)):
            return
        now = time.monotonic()
        generation = self._arming.generation(now)
        if changes := list(self._arming.mute_changes(now)):
            for site, muted in changes:
                self._flags[site] = layout.MUTED * muted
            self._buffers.set_flags(list(self._flags), opened[1].tensor, opened[1].words)
        self._buffers.begin(self._steps, generation, batch.live_rows(), mapped_slots)
        if poisoned := self._finder.poisoned_rows(batch):
            self._buffers.mark_poisoned(poisoned, opened[1].tensor, opened[1].words)
        if kv_lens is not None:
            self._readback.send_lengths(*opened, kv_lens)

    def idle(self, purpose: str = "dummy") -> None:
        """Call before a forward that serves no request. Only its cache writes are watched."""
        self.end()
        if self._open_step(StepBatch.empty(purpose)):
            self._buffers.begin(self._steps, 0, [0] * layout.SPACES)

    def end(self) -> None:
        """Call after the step's last probe. Does nothing if no step is open."""
        if self._open:
            sent, self._open = self._open, None
            self._readback.send(*sent)

    def _open_step(self, batch: StepBatch) -> tuple[Step, Page] | None:
        if page := self._readback.reserve():
            self._open = Step(self._steps, time.time(), self._link.epoch, batch), page
        else:
            self.coverage.add_gap("some steps", "the device fell too far behind the host")
            self._buffers.begin(self._steps, 0, [0] * layout.SPACES)
        return self._open

    def note(self, event: str, detail: str = "") -> None:
        self._history.add_event(self._steps, event, detail)

    def weights_will_change(self, event: str | None = None, detail: str = "") -> None:
        """Cancels the writer's reads of weights, now and for every step so far."""
        self._link.advance_epoch()
        if event:
            self.note(event, detail)

    def check_warm_up(self) -> None:
        """See that every probe ran. Waits for the device, so it is for start-up only."""
        words = site_words(self._buffers.ledger.cpu().numpy(), len(self.sites))
        # Warm-up need not sample, so the first real step vouches for those sites.
        excused = [site.space != layout.TOKENS for site in self.sites]
        self.coverage.check(words[:, layout.SITE_ORDER] + excused, "during warm-up")

    def catch_up(self, timeout: float, *, for_device: bool) -> None:
        """Wait for the writer, if a step that has finished had a hit. Not for a server."""
        self._await_pages(timeout if for_device else 0)
        if not self._writer.is_settled:
            self._writer.wait(timeout)

    def flush(self, timeout: float) -> None:
        """Wait until every step so far is read, and its incidents are on disk."""
        self.end()
        deadline = time.monotonic() + timeout
        arrived = self._await_pages(timeout)
        if not (self._writer.wait(max(0.0, deadline - time.monotonic())) and arrived):
            log.warning("nanprobe: gave up waiting for the device or the disk after %g s.", timeout)

    def _await_pages(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not (arrived := self._readback.poll()) and time.monotonic() < deadline:
            time.sleep(0.001)
        return arrived

    def close(self, timeout: float) -> None:
        try:
            self.flush(timeout)
        finally:
            for site in self.sites:
                site.bind(site.index, None)
            self._readback.close()
            self._writer.close()

    def _consume(self, step: Step, page: NDArray[np.int64]) -> None:
        try:
            self._examine(step, page)
        except Exception:
            self._arming.drained(int(page[layout.SNAPSHOT]))  # or it would stay taken for ever
            raise

    def _examine(self, step: Step, page: NDArray[np.int64]) -> None:
        words = site_words(page, len(self.sites))
        is_serving = step.batch.purpose == "serving"
        hazard = self._finder.find_hazard(step, words)
        if is_serving or hazard:  # an idle rank's dummy steps would crowd out all the others
            self._history.add_step(step, words)
        if hazard:
            self._writer.submit_hazard(hazard, self._history.freeze())
        if is_serving:
            self.coverage.check(words[:, layout.SITE_ORDER], f"in step {step.number}")
            for hit in self._finder.find(step, page, words):
                self._writer.submit(hit, self._history.freeze())
