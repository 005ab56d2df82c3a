"""Decides when the arena is armed again, and which sites may take it.

One program copies the operands while every rank waits, so snapshots are rationed. The writer only
reports here, and the serving thread acts between steps. An arena that was armed in the middle of a
step would go to a site that only received the NaN.
"""

from collections import deque
from collections.abc import Iterator

_BURST = 8  # snapshots that may follow each other at once
_FREE_REPEATS = 3  # examined at a site before it is first muted, for one second
_LONGEST_MUTE_SECONDS = 60.0


class Arming:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._armed = 1
        self._reports: deque[int] = deque()
        self._drained = 0
        self._paid_until = float("-inf")
        self._repeating: deque[int] = deque()
        self._muted_until: dict[int, float] = {}
        self._streaks: dict[int, tuple[int, float]] = {}  # repeats in a row, and the last's time

    def drained(self, generation: int, repeating_site: int | None = None) -> None:
        """Note, from any thread, that the arena was read. Name the site if it was only a repeat."""
        if repeating_site is not None:
            self._repeating.append(repeating_site)
        self._reports.append(generation)

    def generation(self, now: float) -> int:
        """Choose the generation of the arena to arm in the next step."""
        while self._reports:
            self._drained = max(self._drained, self._reports.popleft())
        if self._drained == self._armed and now >= self._paid_until - (_BURST - 2) * self._interval:
            self._paid_until = max(self._paid_until, now) + self._interval
            self._armed += 1
        return self._armed

    @property
    def has_mutes(self) -> bool:
        """Whether any site is muted, or about to be. If not, skip `mute_changes`."""
        return bool(self._repeating or self._muted_until)

    def mute_changes(self, now: float) -> Iterator[tuple[int, bool]]:
        """Yield sites to mute or unmute. Every mute ends, so a new cause there is still found."""
        while self._repeating:
            site = self._repeating.popleft()
            streak, latest = self._streaks.get(site, (0, now))
            streak = streak + 1 if now - latest < 2 * _LONGEST_MUTE_SECONDS else 1
            self._streaks[site] = min(streak, 32), now
            if streak > _FREE_REPEATS:
                seconds = min(2 ** (streak - _FREE_REPEATS - 1), _LONGEST_MUTE_SECONDS)
                self._muted_until[site] = now + seconds
                yield site, True
        for site in [site for site, until in self._muted_until.items() if until <= now]:
            del self._muted_until[site]
            yield site, False
