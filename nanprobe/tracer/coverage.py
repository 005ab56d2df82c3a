"""Knows which sites and which steps are not watched, so that silence is never taken for health."""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nanprobe.errors import log
from nanprobe.incident.record import Unwatched
from nanprobe.text import listed
from nanprobe.tracer.history import History
from nanprobe.tracer.site import Site

_LISTED = 4
# Longer than a usual scrape interval, so that a fault that comes and goes shows in the metrics.
BLIND_SECONDS = 60.0


class Coverage:
    """Tracks the unwatched sites, from the note that each probe leaves in the ledger."""

    def __init__(self, sites: Sequence[Site], gaps: Sequence[Unwatched]) -> None:
        self._groups: dict[str, list[int]] = {}
        for site in sites:
            if site.group is not None:
                self._groups.setdefault(site.group, []).append(site.index)
        self._gaps = tuple(gaps)
        self._silent: dict[str, Unwatched] = {}  # replaced, never changed: two threads read it
        self._patterns: set[bytes] = set()
        _announce(gaps)

    @property
    def is_blind(self) -> bool:
        """Whether every site that should run in each step has been seen not to."""
        return bool(self._silent) and len(self._silent) == len(self._groups)

    def unwatched(self) -> list[Unwatched]:
        return [*self._gaps, *self._silent.values()]

    def add_gap(self, site: str, reason: str) -> None:
        if (gap := Unwatched(site, reason)) not in self._gaps:
            self._gaps += (gap,)
            _announce([gap])

    def check(self, orders: NDArray[np.int64], step: int | None) -> None:
        """List the sites that did not run, for good: they may miss only one batch shape."""
        ran = orders > 0
        if (pattern := ran.tobytes()) in self._patterns:
            return
        if len(self._patterns) >= 64:
            self._patterns.clear()
        self._patterns.add(pattern)
        when = "during warm-up" if step is None else f"in step {step}"
        silent = {
            group: Unwatched(group, f"its probe did not run {when}")
            for group, members in self._groups.items()
            if group not in self._silent and not ran[members].any()
        }
        self._silent = self._silent | silent
        _announce(list(silent.values()))


def _announce(gaps: Sequence[Unwatched]) -> None:
    by_reason: dict[str, list[str]] = {}
    for gap in gaps:
        by_reason.setdefault(gap.reason, []).append(gap.site)
    for reason, names in by_reason.items():
        log.warning("nanprobe: not watching %s: %s.", listed(names, _LISTED), reason)


class MissedSteps:
    """Tracks whether the worker is blind. One missed step starts that, and a traced one ends it."""

    def __init__(self, history: History) -> None:
        self.is_blind = False
        self._history, self._latest = history, 0.0

    def miss(self, step: int, reason: str) -> None:
        self._latest = time.monotonic()
        if not self.is_blind:
            self.is_blind = True
            self._history.add_event(step, "blind", reason)
            log.error("nanprobe: this worker is blind: %s. The model runs on.", reason)

    def see(self, step: int) -> None:
        if self.is_blind and time.monotonic() - self._latest >= BLIND_SECONDS:
            self.is_blind = False
            self._history.add_event(step, "sees_again")
            log.warning("nanprobe: this worker sees again, and has missed no step for a minute.")
