"""The first hit after each start of a server.

A process that failed once may be spoilt, and so may the other ranks of its server. Ranks share no
id, but those on one host start together, and a victim has its origin.
"""

from collections.abc import Iterable

from nanprobe.triage.patterns.fleet import Life
from nanprobe.triage.patterns.hits import Hit

_SLOT_SECONDS = 120


class Launches:
    def __init__(self, hits: Iterable[Hit]) -> None:
        """`hits` is oldest first."""
        self.firsts: list[Hit] = []
        self._by_worker: dict[str, Hit] = {}
        self._by_start: dict[tuple[str, int], Hit] = {}
        for hit in hits:
            if (first := self.first_hit(hit.life)) is None:
                self.firsts.append(first := hit)
            for life in (*hit.lives, *hit.victims):
                self._by_worker.setdefault(life.id, first)
            parallel = hit.record.environment.get("parallel")
            is_parallel = isinstance(parallel, dict) and parallel.get("world_size", 1) != 1
            if is_parallel and (slot := _slot(hit.life)):
                self._by_start.setdefault(slot, first)

    def first_hit(self, life: Life) -> Hit | None:
        """In this worker's server."""
        if life.id in self._by_worker or not (slot := _slot(life)):
            return self._by_worker.get(life.id)
        nearby = (self._by_start.get((slot[0], slot[1] + near)) for near in (0, -1, 1))
        return next(filter(None, nearby), None)


def _slot(life: Life) -> tuple[str, int] | None:
    if life.host is None or life.started is None:
        return None
    return life.host, int(life.started // _SLOT_SECONDS)
