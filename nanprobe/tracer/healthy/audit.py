"""Compares copies of healthy calls with the reference, on a thread of its own.

So a real hit never waits for it, and the serving thread shares only the GIL with it.
"""

import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.errors import UnavailableError, log_failure
from nanprobe.incident.workers import AuditFigures
from nanprobe.reference.agreement import Agreement, measure
from nanprobe.settings import Settings
from nanprobe.tracer.site import Site
from nanprobe.tracer.threads import short_gil_turns, start_thread
from nanprobe.tracer.writer.snapshots import SavedCall

# Is given the rows that disagree, and a sentence that says how.
Report = Callable[[list[int], str], None]


class Auditor:
    def __init__(self, sites: Sequence[Site], settings: Settings, on_rest: Callable[[], None]):
        fit = [site.index for site in sites if site.operation.can_be_audited and not site.feeds]
        self.schedule = AuditSchedule(fit, settings.audit_interval, settings.audit_cpu_share)
        self.figures = AuditFigures()
        self._on_rest = on_rest
        self._audited: set[str] = set()
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threads, self._started = torch.get_num_threads(), threading.Event()
        self._thread = start_thread("audit", self._run)
        self._started.wait(1)
        torch.set_num_threads(threads)  # as the default for new threads, which ours has changed

    def submit(self, saved: SavedCall | None, cpu_seconds: float, report: Report) -> None:
        """Queue a call, or None if it was unreadable. Reading it took `cpu_seconds`."""
        self._work.put(lambda: self._audit(saved, cpu_seconds, report))

    def wait(self, timeout: float) -> None:
        self._work.put((done := threading.Event()).set)
        done.wait(timeout)

    def close(self) -> None:
        self._work.put(None)
        self._thread.join(timeout=1)

    def _run(self) -> None:
        torch.get_num_threads()  # torch's own set-up of a thread must not come after ours
        if not self._started.is_set():
            torch.set_num_threads(1)  # or the reference would take every core, and none be counted
            self._started.set()
        while job := self._work.get():
            with short_gil_turns():
                job()
            del job

    def _audit(self, saved: SavedCall | None, cpu_seconds: float, report: Report) -> None:
        started, agreement = time.thread_time(), None
        try:
            if saved and saved.rows:
                agreement = measure(saved.snapshot, saved.rows)
                self._note(saved.site.name, agreement)
                if not agreement.agrees:
                    report(agreement.rows_beyond, _describe(agreement))
        except UnavailableError:
            pass
        except Exception:
            log_failure("an audit")
        finally:
            if agreement is None:
                self.figures = replace(self.figures, skipped=self.figures.skipped + 1)
            self.schedule.rest(cpu_seconds + time.thread_time() - started)
            self._on_rest()

    def _note(self, site: str, agreement: Agreement) -> None:
        self._audited.add(site)
        old = self.figures
        new = replace(old, audits=old.audits + 1, sites=len(self._audited))
        error, tolerance = min(agreement.error, sys.float_info.max), agreement.tolerance
        if error * old.worst_tolerance >= old.worst_error * tolerance:
            new = replace(new, worst_error=error, worst_tolerance=tolerance, worst_site=site)
        self.figures = new


def _describe(agreement: Agreement) -> str:
    return (
        f"The audit compared {agreement.rows_compared} of this call's rows with the float32 "
        f"reference, and found {len(agreement.rows_beyond)} too far from it. The relative error "
        f"reaches {agreement.error:.3g} ({agreement.where}), and rounding in {agreement.format} "
        f"explains at most {agreement.tolerance:g}. The scan found no NaN or Inf."
    )


class AuditSchedule:
    """Decides which sites the next audit may come from. They queue by their last audit.

    Sites that seldom run, such as a prefill's, gather at the front. They get the first half of each
    interval to themselves. After that, each step admits one more site that ran lately.
    """

    def __init__(self, sites: Iterable[int], interval: float, cpu_share: float) -> None:
        self._queue = list(sites)
        self._interval, self._cpu_share = interval, cpu_share
        self._lock = threading.Lock()
        self._began = self._due = time.monotonic()
        self._orders: NDArray[np.int64] | None = None  # of the latest step
        self._admitted = -1  # how many of the sites that ran lately are wanted
        self._wanted: frozenset[int] = frozenset()

    def wanted(self) -> frozenset[int]:
        return self._wanted

    def after_step(self, orders: NDArray[np.int64]) -> bool:
        """Note which sites ran, and return whether the wanted sites may have changed."""
        self._orders, now = orders, time.monotonic()
        if now < self._due or (self._admitted == 0 and now < self._due + self._interval / 2):
            return False
        with self._lock:
            self._widen(now)
        return True

    def took(self, site: int) -> None:
        with self._lock:
            self._queue.remove(site)
            self._queue.append(site)
            self._began = self._due
            self._due = math.inf
            self._wanted = frozenset()

    def rest(self, cpu_seconds: float) -> None:
        """Schedule the next audit: after the interval, and late enough to keep to the CPU share."""
        with self._lock:
            now = time.monotonic()
            paid = now + cpu_seconds * (1 / self._cpu_share - 1)
            # After an idle spell, the audits that were missed are not made up.
            self._due = max(self._began + self._interval, now + self._interval / 2, paid)
            self._admitted = -1
            if self._due <= now:
                self._widen(now)

    def _widen(self, now: float) -> None:
        if self._orders is None or now < self._due:
            return
        self._admitted = max(self._admitted + 1, int(now >= self._due + self._interval / 2))
        lately = np.flatnonzero(self._orders[self._queue])
        if not self._admitted:
            stop = lately[0] if len(lately) else None
        else:
            stop = lately[self._admitted - 1] + 1 if self._admitted <= len(lately) else None
        self._wanted = frozenset(self._queue[:stop])
