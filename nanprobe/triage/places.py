"""Patterns in where the hits were: on one GPU, one host or one rank."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from nanprobe.triage.fleet import WorkerRun
from nanprobe.triage.hits import Hit
from nanprobe.triage.statistics import MIN_CASES, Pattern, Search, chance, chance_among, percent

_PLACES: dict[str, tuple[str, Callable[[WorkerRun], object]]] = {
    "gpu": ("GPU", lambda life: life.gpu),
    "host": ("host", lambda life: life.host),
    "rank": ("rank", lambda life: life.rank),
}


@dataclass
class _Load:
    workers: int = 0
    served: int = 0
    uptime: float = 0

    def add(self, life: WorkerRun) -> None:
        self.workers += 1
        self.served += life.served
        self.uptime += life.uptime


class Places:
    """How the fleet's work was shared out, which is the same for every group."""

    def __init__(self, fleet: Collection[WorkerRun]) -> None:
        self._loads = {name: defaultdict[object, _Load](_Load) for name in _PLACES}
        self._totals = {name: _Load() for name in _PLACES}
        self._has_heartbeats = any(life.heartbeat is not None for life in fleet)
        for dimension, (_, place_of) in _PLACES.items():
            for life in fleet:
                if (place := place_of(life)) is not None:
                    self._loads[dimension][place].add(life)
                    self._totals[dimension].add(life)

    def search(self, firsts: Sequence[Hit]) -> Iterator[Search]:
        """Look for a place that stands out. `firsts` holds the first hit of each server start."""
        for dimension, (_, place_of) in _PLACES.items():
            cases = [hit for hit in firsts if place_of(hit.life) is not None]
            if len(self._loads[dimension]) < 2:
                is_fixed = self._has_heartbeats or not self._loads[dimension]
                yield Search(dimension, "fixed" if is_fixed else "no_baseline")
            elif len(cases) < MIN_CASES:
                yield Search(dimension, "too_few")
            elif not self._has_heartbeats and self._totals[dimension].workers == len(cases):
                yield Search(dimension, "no_baseline")
            else:
                yield Search(dimension, "tested", list(self._patterns(dimension, cases)))

    def _patterns(self, dimension: str, cases: Sequence[Hit]) -> Iterator[Pattern]:
        (name, place_of) = _PLACES[dimension]
        total = self._totals[dimension]
        of = len(cases)
        # Where several ranks failed together, the lowest is the origin only by convention.
        spans = ({place_of(life) for life in hit.lives} for hit in cases)
        for place, hits in Counter(span.pop() for span in spans if len(span) == 1).most_common(4):
            load = self._loads[dimension][place]
            shares = {
                "the traffic": load.served / total.served if total.served else None,
                "the uptime": load.uptime / total.uptime if total.uptime else None,
                "the workers": load.workers / total.workers,
            }
            known = [(what, share) for what, share in shares.items() if share is not None]
            # A fault may come with each start, each request or each hour. A pattern beats all.
            p_value = max(
                chance_among(hits, of, load.workers, total.workers),
                *(chance(hits, of, share) for _, share in known[:-1] or known),
            )
            what, share = known[0]
            where = f"rank {place}" if dimension == "rank" else f"one {name}, {place}"
            sentence = (
                f"{hits:,} of {of:,} starts that failed did so on {where}, "
                f"which had {percent(share)} of {what}."
            )
            p_value *= len(self._loads[dimension])
            yield Pattern(dimension, str(place), hits, of, share, p_value, sentence)
