"""Brings each step's ledger to the host through a ring of pinned pages."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device.link import Link
from nanprobe.errors import log_failure
from nanprobe.tracer.step import Step

_PAGES = 32
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Page:
    tensor: torch.Tensor
    words: NDArray[np.int64]  # the same memory
    event: Any
    lengths: torch.Tensor  # room for KV lengths that only the device knows
    length_values: NDArray[np.int32]


class Readback:
    """A thread polls, so the last step before an idle spell is read like any other."""

    def __init__(
        self,
        link: Link,
        ledger: torch.Tensor,
        requests: int,
        consume: Callable[[Step, NDArray[np.int64]], None],
    ) -> None:
        self._link, self._ledger, self._consume = link, ledger, consume
        tensors = link.host_buffer(_PAGES * len(ledger), torch.int64).view(_PAGES, -1)
        lengths = link.host_buffer(_PAGES * requests, torch.int32).view(_PAGES, requests)
        self._free = deque(
            Page(tensor, tensor.numpy(), link.new_event(), row, row.numpy())
            for tensor, row in zip(tensors, lengths, strict=True)
        )
        self._in_flight: deque[tuple[Step, Page]] = deque()
        self._polling = threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nanprobe-readback", daemon=True)
        self._thread.start()

    def reserve(self) -> Page | None:
        """None if every page is in flight: the device is that far behind the host."""
        if not self._free:
            self.poll()
        return self._free.popleft() if self._free else None

    def send_lengths(self, step: Step, page: Page, lengths: torch.Tensor) -> None:
        """The step's KV lengths become these, by the time that it is consumed."""
        self._link.send(lengths, page.lengths[: len(lengths)])
        step.lengths_on_page = True

    def send(self, step: Step, page: Page) -> None:
        self._link.send(self._ledger, page.tensor)
        self._link.record(page.event)
        self._in_flight.append((step, page))

    def poll(self) -> bool:
        """Consume the pages that have arrived, in order. Returns whether none is left."""
        with self._polling:
            while self._in_flight and self._link.has_arrived(self._in_flight[0][1].event):
                step, page = self._in_flight.popleft()
                try:
                    if step.lengths_on_page:
                        step.batch.kv_lens = page.length_values[: len(step.batch.kv_lens)].copy()
                    self._consume(step, page.words)
                finally:
                    self._free.append(page)
            return not self._in_flight

    def close(self) -> None:
        self._stop.set()
        self._thread.join(timeout=1)

    def _run(self) -> None:
        self._link.adopt_thread()
        while not self._stop.wait(_POLL_SECONDS):
            try:
                self.poll()
            except Exception:
                log_failure("reading the ledger")
