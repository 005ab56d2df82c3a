"""Decides when the arena is armed again, and which sites may take it.

One program copies the operands while every rank waits, so snapshots are rationed. A site's first
snapshot comes out of a reserve that repeats cannot touch: when their own ration is spent, the sites
that have had a snapshot are muted, and the arena stays armed for all others.

The writer only reports here, and the serving thread acts between steps. An arena that was armed in
the middle of a step would go to a site that only received the NaN.
"""

from collections import deque
from collections.abc import Iterator

from nanprobe.tracer.ration import Ration

_BURST = 8  # snapshots that may follow each other at once
_FREE_REPEATS = 3  # examined at a site before it is first muted, for one second
_LONGEST_MUTE_SECONDS = 60.0


class Arming:
    def __init__(self, interval: float) -> None:
        self._ration, self._reserve = Ration(_BURST, interval), Ration(_BURST, interval)
        self._armed = 1
        self._reports: deque[tuple[int, int | None]] = deque()
        self._drained = 0
        self._seen: set[int] = set()  # the sites that have had a snapshot
        self._mutes_seen = False
        self._repeating: deque[int] = deque()
        self._muted: set[int] = set()
        self._muted_until: dict[int, float] = {}
        self._streaks: dict[int, tuple[int, float]] = {}  # repeats in a row, and the last's time

    def drained(self, generation: int, site: int | None = None, *, is_repeat: bool = False) -> None:
        """Note, from any thread, that the arena was read. Name the site that took it, if known."""
        if is_repeat and site is not None:
            self._repeating.append(site)
        self._reports.append((generation, site))

    def generation(self, now: float) -> int:
        """Choose the generation of the arena to arm in the next step."""
        while self._reports:
            generation, site = self._reports.popleft()
            if generation > self._drained:
                self._drained = generation
                self._charge(site, now)
        self._mutes_seen = self._ration.is_spent(now)
        if self._drained == self._armed and not (self._mutes_seen and self._reserve.is_spent(now)):
            self._armed += 1
        return self._armed

    def _charge(self, site: int | None, now: float) -> None:
        if site is None:  # it cannot be muted, so it must use up both
            self._reserve.spend(now)
            self._ration.spend(now)
            return
        is_known = site in self._seen or self._reserve.is_spent(now)
        (self._ration if is_known else self._reserve).spend(now)
        self._seen.add(site)

    @property
    def has_mutes(self) -> bool:
        """Whether any site is muted, or about to be. If not, skip `mute_changes`."""
        return bool(self._mutes_seen or self._repeating or self._muted)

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
        self._muted_until = {site: end for site, end in self._muted_until.items() if end > now}
        wanted = self._muted_until.keys() | (self._seen if self._mutes_seen else ())
        changed, self._muted = wanted ^ self._muted, wanted
        yield from ((site, site in wanted) for site in changed)
