"""The tracer: what the serving thread calls. Between `begin` and `end` it never waits."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from nanprobe.device import layout
from nanprobe.device.ledger import UNLIMITED, Buffers, site_words
from nanprobe.device.link import Link
from nanprobe.device.selftest import self_test
from nanprobe.errors import NanprobeError
from nanprobe.incident.record import Unwatched
from nanprobe.settings import Settings
from nanprobe.tracer.background import Background
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.readback import Page
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Step, StepBatch, Ticket

_NO_ROWS, _PAUSED = [0] * layout.SPACES, [layout.PAUSED] * layout.SPACES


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
        self._buffers = _allocate(settings, link.device, len(sites), rows)
        for index, site in enumerate(sites):
            site.bind(index, self._buffers)
        self._steps = 0
        self._open: tuple[Step, Page] | None = None
        self._has_begun = False  # since the last `confirm_step`
        # What the device was last told.
        self._is_paused = False
        self._ticket: Ticket | None = None
        self._muted: set[int] = set()
        self.background = Background(
            settings, link, self._buffers, sites, rows, identity, gaps, lambda: self._steps
        )
        self.coverage, self._readback = self.background.coverage, self.background.readback

    @property
    def incidents(self) -> list[Path]:
        return list(self.background.shelf.folders)

    def begin(
        self, batch: StepBatch, mapped_blocks: int = UNLIMITED, kv_lens: torch.Tensor | None = None
    ) -> None:
        """Call before each real forward, on the compute stream.

        Give `kv_lens`, as int32 on the device, if the batch's are only an upper bound.
        """
        self.end()
        self._steps += 1  # also while paused, since ranks are matched by their step numbers
        if not (opened := self._open_step(batch)):
            self._has_begun = self._is_paused
            return
        (step, page), background, now = opened, self.background, time.monotonic()
        generation = background.arming.generation(now)
        step.ticket = background.borrowing.tickets.current
        if step.ticket or background.arming.has_mutes:
            self._update_flags(step.ticket, page, now)
        ticket = step.ticket.number if step.ticket else 0
        self._buffers.begin(self._steps, generation, batch.live_rows(), mapped_blocks, ticket)
        if poisoned := background.examiner.finder.poisoned_rows(batch):
            self._buffers.mark_poisoned(poisoned, page.tensor, page.words)
        if kv_lens is not None:
            self._readback.send_lengths(step, page, kv_lens)
        self._has_begun = True

    def confirm_step(self) -> None:
        """Call after each real forward, from a hook that shares nothing with that of `begin`."""
        if not self._has_begun:
            self.background.missed.miss(self._steps, "a forward ran, and no step was opened for it")
        self._has_begun = False

    def idle(self, purpose: str = "dummy") -> None:
        """Call before a forward that serves no request. Only its cache writes are watched."""
        self.end()
        if self._open_step(StepBatch.empty(purpose)):
            self._buffers.begin(self._steps, 0, _NO_ROWS)

    def end(self) -> None:
        """Call after the step's last probe. Does nothing if no step is open."""
        if self._open:
            sent, self._open = self._open, None
            try:
                self._readback.send(*sent)
            except Exception:
                self.background.missed.miss(self._steps, "a step's ledger could not be fetched")
                raise

    def _open_step(self, batch: StepBatch) -> tuple[Step, Page] | None:
        was_paused, self._is_paused = self._is_paused, self.background.is_paused
        if self._is_paused:
            if not was_paused:
                self._buffers.begin(self._steps, 0, _PAUSED)
        elif page := self._readback.reserve():
            self._open = Step(self._steps, time.time(), self._link.epoch, batch), page
        else:
            self.coverage.add_gap("some steps", "the device fell too far behind the host")
            self._buffers.begin(self._steps, 0, _NO_ROWS)
        return self._open

    def _update_flags(self, ticket: Ticket | None, page: Page, now: float) -> None:
        """Without a ticket no site is wanted, so the last one's flags may stay."""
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
            self._buffers.set_flags(flags, page.tensor, page.words)

    def note(self, event: str, detail: str = "") -> None:
        self.background.history.add_event(self._steps, event, detail)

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
        self.coverage.check(words[:, layout.SITE_ORDER] + excused, step=None)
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
