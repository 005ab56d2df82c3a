"""Keeps a storm of faults from flooding the server's log."""

import time

from nanprobe.errors import log


class LogBudget:
    """A burst of lines, and then one in each interval. For one thread."""

    def __init__(self, burst: int, interval: float) -> None:
        self._burst, self._interval = burst, interval
        self._paid_until = float("-inf")
        self._held_back = 0

    def log(self, level: int, line: str) -> None:
        now = time.monotonic()
        if self._paid_until - now > (self._burst - 1) * self._interval:
            self._held_back += 1
            return
        self._paid_until = max(self._paid_until, now) + self._interval
        more = f"({self._held_back} lines were left out before this one.) " * bool(self._held_back)
        self._held_back = 0
        log.log(level, "nanprobe: %s%s", more, line)
