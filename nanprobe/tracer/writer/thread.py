"""The background thread that does all that is slow: draining, diagnosis and the disk."""

import functools
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable

from nanprobe.device.link import HostLink
from nanprobe.errors import log_failure
from nanprobe.tracer import threads
from nanprobe.tracer.arming import Arming
from nanprobe.tracer.containment import Action
from nanprobe.tracer.history import FrozenHistory
from nanprobe.tracer.step import BadNullBlock, Hit, Likeness
from nanprobe.tracer.storage.outbox import Outbox
from nanprobe.tracer.writer.incidents import IncidentWriter

_BACKLOG = 64  # each job holds on to a timeline's worth of steps
_ACTIONS_BACKLOG = 4096
_SAVE_SECONDS = 0.5
_SAVE_CPU_SHARE = 0.02  # in a storm over many sites, rewriting their counts would hog the GIL


class WriterThread:
    def __init__(
        self, incidents: IncidentWriter, outbox: Outbox, link: HostLink, arming: Arming
    ) -> None:
        self.is_settled = True  # nothing was submitted since the last wait
        self._incidents, self._outbox = incidents, outbox
        self._link, self._arming = link, arming
        # A job, an event to set once all before it is on disk, or None to stop.
        self._work: queue.SimpleQueue[Callable[[], object] | threading.Event | None]
        self._work = queue.SimpleQueue()
        self._seen: set[Likeness] = set()
        # These only grow, and each has one thread that writes it.
        self._turned_away: Counter[Likeness] = Counter()
        self._counted: Counter[Likeness] = Counter()
        self._snapshots_due = self._snapshots_done = 0
        self._thread = threads.start_thread("writer", self._run)

    @property
    def is_writing(self) -> bool:
        return self._snapshots_due > self._snapshots_done or self._incidents.counts.is_waiting

    def submit(self, hit: Hit, history: Callable[[], FrozenHistory]) -> None:
        """Queue a hit without blocking. If a slow disk has filled the queue, only count repeats."""
        if hit.is_aftermath:
            if hit.has_operands:
                self._arming.drained(hit.ledger.generation, hit.site.index, is_repeat=True)
            return
        self.is_settled = False
        if hit.has_operands or hit.likeness not in self._seen or self._work.qsize() < _BACKLOG:
            self._seen.add(hit.likeness)
            self._snapshots_due += hit.has_operands
            self.do(functools.partial(self._write, hit, history()))
        else:
            self._turned_away[hit.likeness] += 1

    def submit_null_block(self, null_block: BadNullBlock, history: FrozenHistory) -> None:
        if self._work.qsize() < 2 * _BACKLOG:
            self.do(functools.partial(self._incidents.write_null_block, null_block, history))

    def submit_action(self, last_step: int, action: Action) -> None:
        if self._work.qsize() < _ACTIONS_BACKLOG:
            self.do(functools.partial(self._incidents.write_action, last_step, action))

    def do(self, job: Callable[[], object]) -> None:
        self._work.put(threads.short_gil_turns()(job))

    def wait(self, timeout: float) -> bool:
        """Wait for the queue to empty, and return whether it did."""
        self.is_settled = True
        self._work.put(done := threading.Event())
        return done.wait(max(timeout, 0))

    def close(self) -> None:
        self.do(self._outbox.close)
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
            self._incidents.count_unseen(likeness, count)
        self._outbox.save(now_or_never=now_or_never)
        self._incidents.counts.settle(now_or_never=now_or_never)

    def _write(self, hit: Hit, history: FrozenHistory) -> None:
        is_new = False
        try:
            is_new = self._incidents.write_hit(hit, history)
        finally:
            if hit.has_operands:
                self._snapshots_done += 1
                self._arming.drained(hit.ledger.generation, hit.site.index, is_repeat=not is_new)
