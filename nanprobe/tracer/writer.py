"""The background thread that does all that is slow: draining, diagnosis and the disk."""

import functools
import queue
import threading
import time
from collections.abc import Callable

import torch

from nanprobe.device.arena import drain
from nanprobe.device.link import Link
from nanprobe.errors import log_failure
from nanprobe.tracer.arming import Arming
from nanprobe.tracer.evidence import Evidence, gather
from nanprobe.tracer.history import Past
from nanprobe.tracer.recorder import Recorder
from nanprobe.tracer.step import Hazard, Hit

_BACKLOG = 1024
_SAVE_COUNTS_SECONDS = 0.5


class Writer:
    def __init__(self, recorder: Recorder, link: Link, arena: torch.Tensor, arming: Arming) -> None:
        self._recorder, self._link, self._arena, self._arming = recorder, link, arena, arming
        # A job, an event to set once all before it is on disk, or None to stop.
        self._work: queue.SimpleQueue[Callable[[], None] | threading.Event | None]
        self._work = queue.SimpleQueue()
        self._seen: set[tuple[int, int]] = set()
        self._thread = threading.Thread(target=self._run, name="nanprobe-writer", daemon=True)
        self._thread.start()
        self.is_settled = True  # nothing was submitted since the last wait

    def submit(self, hit: Hit, past: Past) -> None:
        """Never blocks. Behind a hung disk, only repeats are dropped."""
        likeness = hit.site.index, hit.ledger.flags
        if hit.is_aftermath:
            if hit.ledger.generation:
                self._arming.drained(hit.ledger.generation, hit.site.index)
        elif hit.ledger.generation or likeness not in self._seen or self._work.qsize() < _BACKLOG:
            self._seen.add(likeness)
            self.is_settled = False
            self._work.put(functools.partial(self._write, hit, past))

    def submit_hazard(self, hazard: Hazard, past: Past) -> None:
        if self._work.qsize() < _BACKLOG:
            self._work.put(functools.partial(self._recorder.record_hazard, hazard, past))

    def wait(self, timeout: float) -> bool:
        """Returns whether all that was submitted is on disk."""
        self.is_settled = True
        self._work.put(done := threading.Event())
        return done.wait(timeout)

    def close(self) -> None:
        self._work.put(None)
        self._thread.join(timeout=1)

    def _run(self) -> None:
        self._link.adopt_thread()
        saved = time.monotonic()
        while True:
            try:
                item = self._work.get(timeout=_SAVE_COUNTS_SECONDS)
            except queue.Empty:
                item = threading.Event()
            if item is None:
                return
            try:
                if callable(item):
                    item()
                if not callable(item) or time.monotonic() > saved + _SAVE_COUNTS_SECONDS:
                    saved = time.monotonic()
                    self._recorder.save_counts()
            except Exception:
                log_failure("writing an incident")
            if isinstance(item, threading.Event):
                item.set()

    def _write(self, hit: Hit, past: Past) -> None:
        generation, is_new = hit.ledger.generation, False
        try:
            collect = functools.partial(self._collect, hit) if generation else None
            is_new = self._recorder.record(hit, past, collect)
        finally:
            if generation:
                self._arming.drained(generation, None if is_new else hit.site.index)

    def _collect(self, hit: Hit) -> Evidence:
        capture = drain(self._arena, self._link, hit.site.operands)
        # Free already, so that a second fault need not wait for this one's diagnosis and disk.
        self._arming.drained(hit.ledger.generation)
        return gather(hit, capture, self._link, self._arena.nbytes)
