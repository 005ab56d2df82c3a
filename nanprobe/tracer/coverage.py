"""Knows what is not watched, so that silence is never taken for health."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nanprobe.errors import log
from nanprobe.incident.record import Unwatched
from nanprobe.tracer.site import Site

_LISTED = 4


class Coverage:
    """Every launch notes in the ledger that it ran, and every step's notes are checked."""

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
        """A site that was silent once stays listed: it may be blind for one batch shape only."""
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
        more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        log.warning("nanprobe: not watching %s%s: %s.", ", ".join(names[:_LISTED]), more, reason)
