"""The background thread that does all that is slow: draining, diagnosis and the disk."""

import functools
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable

import torch

from nanprobe.device.arena import drain
from nanprobe.device.link import Link
from nanprobe.errors import log_failure
from nanprobe.tracer import gil
from nanprobe.tracer.arming import Arming
from nanprobe.tracer.evidence import Evidence, gather
from nanprobe.tracer.history import Past
from nanprobe.tracer.recorder import Likeness, Recorder
from nanprobe.tracer.shelf import Shelf
from nanprobe.tracer.step import Hazard, Hit
from nanprobe.tracer.threads import start_thread

_BACKLOG = 64  # each job holds on to a timeline's worth of steps
_SAVE_SECONDS = 0.5
_SAVE_CPU_SHARE = 0.02  # in a storm over many sites, rewriting their counts would hog the GIL


class Writer:
    def __init__(
        self,
        recorder: Recorder,
        shelf: Shelf,
        link: Link,
        arena: torch.Tensor,
        arming: Arming,
    ) -> None:
        self.is_settled = True  # nothing was submitted since the last wait
        self._recorder, self._shelf = recorder, shelf
        self._link, self._arena, self._arming = link, arena, arming
        # A job, an event to set once all before it is on disk, or None to stop.
        self._work: queue.SimpleQueue[Callable[[], object] | threading.Event | None]
        self._work = queue.SimpleQueue()
        self._seen: set[Likeness] = set()
        # These only grow, and each has one thread that writes it.
        self._turned_away: Counter[Likeness] = Counter()
        self._counted: Counter[Likeness] = Counter()
        self._snapshots_due = self._snapshots_done = 0
        self._thread = start_thread("writer", self._run)

    @property
    def is_writing(self) -> bool:
        return self._snapshots_due > self._snapshots_done

    def submit(self, hit: Hit, past: Callable[[], Past]) -> None:
        """Never blocks. Behind a slow disk, repeats are only counted."""
        likeness = hit.site.index, hit.ledger.flags
        if hit.is_aftermath:
            if hit.ledger.generation:
                self._arming.drained(hit.ledger.generation, hit.site.index)
            return
        self.is_settled = False
        if hit.ledger.generation or likeness not in self._seen or self._work.qsize() < _BACKLOG:
            self._seen.add(likeness)
            self._snapshots_due += bool(hit.ledger.generation)
            self.do(functools.partial(self._write, hit, past()))
        else:
            self._turned_away[likeness] += 1

    def submit_hazard(self, hazard: Hazard, past: Past) -> None:
        if self._work.qsize() < 2 * _BACKLOG:
            self.do(functools.partial(self._recorder.record_hazard, hazard, past))

    def do(self, job: Callable[[], object]) -> None:
        self._work.put(gil.handed_over_promptly()(job))

    def wait(self, timeout: float) -> bool:
        """Returns whether all that was submitted has been dealt with."""
        self.is_settled = True
        self._work.put(done := threading.Event())
        return done.wait(max(timeout, 0))

    def close(self) -> None:
        self.do(self._shelf.close)
        self._work.put(None)
        self._thread.join(timeout=1)

    def _run(self) -> None:
        self._link.adopt_thread()
        next_save = 0.0
        while (item := self._next()) is not None:
            is_flush = isinstance(item, threading.Event)
            try:
                if callable(item):
                    item()
                if is_flush or time.monotonic() > next_save:
                    started = time.thread_time()
                    self._save(now_or_never=is_flush)
                    cost = time.thread_time() - started
                    next_save = time.monotonic() + max(_SAVE_SECONDS, cost / _SAVE_CPU_SHARE)
            except Exception:
                log_failure("writing an incident")
            finally:
                if isinstance(item, threading.Event):
                    item.set()
                del item  # it may hold a snapshot, and the next job may be days away

    def _next(self) -> Callable[[], object] | threading.Event | None:
        try:
            return self._work.get(timeout=_SAVE_SECONDS)
        except queue.Empty:
            return lambda: None

    def _save(self, *, now_or_never: bool) -> None:
        for likeness, count in (Counter(dict(self._turned_away)) - self._counted).items():
            self._counted[likeness] += count
            self._recorder.count_unseen(likeness, count)
        self._shelf.save(now_or_never=now_or_never)

    def _write(self, hit: Hit, past: Past) -> None:
        generation, is_new = hit.ledger.generation, False
        try:
            collect = functools.partial(self._collect, hit) if generation else None
            is_new = self._recorder.record(hit, past, collect)
        finally:
            if generation:
                self._snapshots_done += 1
                self._arming.drained(generation, None if is_new else hit.site.index)

    def _collect(self, hit: Hit) -> Evidence:
        capture = drain(self._arena, self._link, hit.site.operands)
        # Free already, so that a second fault need not wait for this one's diagnosis and disk.
        self._arming.drained(hit.ledger.generation)
        return gather(hit, capture, self._link, self._arena.nbytes)
