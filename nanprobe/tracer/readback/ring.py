"""Brings each step's ledger to the host through a ring of pinned pages.

Each page has a slot on the device, where the ledger waits for the bus while the next step runs.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.link import HostLink
from nanprobe.errors import log_failure
from nanprobe.tracer.step import Step
from nanprobe.tracer.threads import start_thread

_PAGES = 32
_POLL_SECONDS = 0.02
_NOT_ARRIVED = -1


class Page:
    """Holds one step's ledger, and after it the KV lengths that only the device knows."""

    def __init__(self, slot: torch.Tensor, pinned: torch.Tensor, words: int, event: Any) -> None:
        self.slot, self.pinned, self.event = slot, pinned, event
        self.held_ledger, self.held_lengths = slot[:words], slot[words:].view(torch.int32)
        self.tensor = pinned[:words]
        self.words: NDArray[np.int64] = self.tensor.numpy()
        self.lengths: NDArray[np.int32] = pinned[words:].view(torch.int32).numpy()

    def send(self, link: HostLink, ledger: torch.Tensor) -> None:
        """Queue the ledger's copy to the host, which `event` ends."""
        self.words[layout.STEP] = _NOT_ARRIVED
        link.hold(ledger, self.held_ledger)
        link.send(self.slot, self.pinned, self.event)


def make_pages(link: HostLink, ledger: torch.Tensor, count: int, words: int) -> list[Page]:
    """Allocate `count` pages, which have `words` in all."""
    slots, pinned = (
        allocate(words, torch.int64).view(count, -1)
        for allocate in (link.device_buffer, link.host_buffer)
    )
    return [Page(slots[at], pinned[at], len(ledger), link.new_event()) for at in range(count)]


def ring_words(ledger: torch.Tensor, requests: int) -> int:
    """Count the ring's words. It takes that many on the host, and again on the device."""
    return _PAGES * (len(ledger) + -(-requests // 2))


class LedgerRing:
    """The ring and its thread. It polls, so the last step before an idle spell is read too."""

    def __init__(
        self,
        link: HostLink,
        ledger: torch.Tensor,
        requests: int,
        consume: Callable[[Step, NDArray[np.int64]], None],
        tick: Callable[[], None],
    ) -> None:
        """Start the thread. It calls `tick` after each poll, and never during `consume`."""
        self._link, self._ledger, self._consume, self._tick = link, ledger, consume, tick
        self._free = deque(make_pages(link, ledger, _PAGES, ring_words(ledger, requests)))
        self._in_flight: deque[tuple[Step, Page | None]] = deque()
        self._blank = np.zeros(len(ledger), np.int64)
        self.is_device_dead = False
        self._polling = threading.Lock()
        self._stop = threading.Event()
        self._thread = start_thread("readback", self._run)

    def reserve(self) -> Page | None:
        """Take a free page. Return None if the device is so far behind that all are in flight."""
        if not self._free:
            self.poll()
        return self._free.popleft() if self._free else None

    def send_lengths(self, step: Step, page: Page, lengths: torch.Tensor) -> None:
        """Fetch KV lengths from the device. They replace the step's own before it is consumed."""
        self._link.hold(lengths, page.held_lengths[: len(lengths)])
        step.lengths_on_page = True

    def send(self, step: Step, page: Page | None) -> None:
        """Queue a step. One with no page left the ledger alone, and only waits for its turn."""
        if page:
            page.send(self._link, self._ledger)
        self._in_flight.append((step, page))

    def poll(self) -> bool:
        """Consume the pages that have arrived, in order. Returns whether none is left."""
        with self._polling:
            while self._in_flight and self._has_arrived(*self._in_flight[0]):
                step, page = self._in_flight.popleft()
                try:
                    if page and step.lengths_on_page:
                        step.batch.kv_lens = page.lengths[: len(step.batch.kv_lens)].copy()
                    self._consume(step, page.words if page else self._blank)
                except Exception:
                    log_failure("reading the ledger")
                finally:
                    self._free.extend([page] if page else ())
            return not self._in_flight

    def wait(self, timeout: float, then: Callable[[], None] | None = None) -> bool:
        """Poll until no page is left. Then call `then`, under the same lock as `tick`."""
        deadline = time.monotonic() + timeout
        while not (arrived := self.poll()) and time.monotonic() < deadline:
            time.sleep(0.001)
        if then:
            with self._polling:
                then()
        return arrived

    def close(self) -> None:
        self._stop.set()
        self._thread.join(timeout=1)

    def _has_arrived(self, step: Step, page: Page | None) -> bool:
        if page is None:
            return True
        try:
            return self._link.has_arrived(page.event)
        except Exception:
            # After a device fault every query raises, also for a copy that had finished before.
            log_failure("the device")
            self.is_device_dead = True
            if page.words[layout.STEP] != step.number:
                page.words[:] = 0
                step.batch.purpose = "lost"
            return True

    def _run(self) -> None:
        self._link.adopt_thread()
        while not self._stop.wait(_POLL_SECONDS):
            self.poll()
            with self._polling:
                self._tick()
