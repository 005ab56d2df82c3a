"""Whose turn it is to be audited, and when."""

import math
import threading
import time
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


class Rotation:
    """Sites wait in the order of their last audit.

    Some seldom run, as a prefill's do, and they gather at the front. They get the first half of
    each interval to themselves. After that, each step admits one more site that ran lately.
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
        """Returns whether the wanted sites may have changed."""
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
            self._began, self._due, self._wanted = self._due, math.inf, frozenset()

    def rest(self, cpu_seconds: float) -> None:
        """An audit is over. The next waits for the interval, and until this one is paid for."""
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
