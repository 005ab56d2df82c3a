"""Compares copies of healthy calls with the reference, on a thread of its own.

So a real hit never waits for it, and the serving thread shares only the GIL with it.
"""

import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from nanprobe.errors import log_failure
from nanprobe.incident.workers import AuditFigures
from nanprobe.reference import UnavailableError
from nanprobe.reference.agreement import Agreement, measure
from nanprobe.settings import Settings
from nanprobe.tracer import gil
from nanprobe.tracer.evidence import Evidence
from nanprobe.tracer.rotation import Rotation
from nanprobe.tracer.site import Site
from nanprobe.tracer.threads import start_thread
from nanprobe.tracer.tickets import has_reference

# Is given the rows that disagree, and a sentence that says how.
Report = Callable[[list[int], str], None]


class Auditor:
    def __init__(self, sites: Sequence[Site], settings: Settings, on_rest: Callable[[], None]):
        # The sampler's reference guesses at a request's history, so it cannot judge a healthy row.
        fit = [site.index for site in sites if has_reference(site) and site.operation != "sampler"]
        self.rotation = Rotation(fit, settings.audit_interval, settings.audit_cpu_share)
        self.figures = AuditFigures()
        self._on_rest = on_rest
        self._audited: set[str] = set()
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threads, self._started = torch.get_num_threads(), threading.Event()
        self._thread = start_thread("audit", self._run)
        self._started.wait(1)
        torch.set_num_threads(threads)  # as the default for new threads, which ours has changed

    def submit(self, evidence: Evidence | None, cpu_seconds: float, report: Report) -> None:
        """`cpu_seconds` were spent on reading it. It is None if it could not be read."""
        self._work.put(lambda: self._audit(evidence, cpu_seconds, report))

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
            with gil.handed_over_promptly():
                job()
            del job

    def _audit(self, evidence: Evidence | None, cpu_seconds: float, report: Report) -> None:
        started, agreement = time.thread_time(), None
        try:
            if evidence and evidence.rows:
                agreement = measure(evidence.snapshot, evidence.rows)
                self._note(evidence.site.name, agreement)
                if not agreement.agrees:
                    report(agreement.rows_beyond, _describe(agreement))
        except UnavailableError:
            pass
        except Exception:
            log_failure("an audit")
        finally:
            if agreement is None:
                self.figures = replace(self.figures, skipped=self.figures.skipped + 1)
            self.rotation.rest(cpu_seconds + time.thread_time() - started)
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
