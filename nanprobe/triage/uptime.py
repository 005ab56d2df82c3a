"""Patterns in how long a worker ran before its first hit.

If age made no difference, first hits would fall evenly over the time that workers spent waiting
for one. Later hits say little: a worker may stay spoilt, and a record keeps its last repeats only.
"""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from nanprobe.engines.profile import words_of
from nanprobe.text import duration
from nanprobe.triage.fleet import WorkerRun
from nanprobe.triage.hits import Hit, ServerStarts
from nanprobe.triage.statistics import (
    FALSE_ALARM_RATE,
    MIN_CASES,
    Pattern,
    Search,
    chance,
    percent,
    strongest,
)

_EARLY_SECONDS = (60, 600)
_LATE_SECONDS = [round(900 * 2 ** (half / 2)) for half in range(26)]  # up to two months


class _Waits:
    """For how long each worker ran without a hit."""

    def __init__(self, lengths: Iterable[float]) -> None:
        self._lengths = sorted(lengths)
        self._sums = [0.0, *itertools.accumulate(self._lengths)]

    def share_after(self, age: float) -> float:
        at = bisect.bisect(self._lengths, age)
        after = self._sums[-1] - self._sums[at] - age * (len(self._lengths) - at)
        return min(max(after / self._sums[-1], 0), 1) if self._sums[-1] else 1


def search_uptime(launches: ServerStarts, fleet: Collection[WorkerRun]) -> Search:
    if len(firsts := launches.firsts) < MIN_CASES:
        return Search("uptime", "too_few")
    if len(ages := [hit.uptime for hit in firsts if hit.uptime is not None]) < MIN_CASES:
        return Search("uptime", "no_baseline")
    ends = [(life, launches.first_hit(life)) for life in fleet]
    waits = _Waits((hit.uptime or 0) if hit else life.uptime for life, hit in ends)
    patterns = strongest(_patterns(ages, waits))
    if patterns and patterns[0].value.startswith(">") and patterns[0].p_value < FALSE_ALARM_RATE:
        steps = _Waits(_step(hit) if hit else life.steps for life, hit in ends)
        patterns = [replace(patterns[0], sentence=patterns[0].sentence + _doubts(firsts, steps))]
    return Search("uptime", "tested", patterns)


def _patterns(ages: Sequence[float], waits: _Waits) -> Iterator[Pattern]:
    of, edges = len(ages), [edge for edge in _LATE_SECONDS if edge <= max(ages)]
    tests = len(edges) + len(_EARLY_SECONDS)
    for edge in edges:
        late = [age for age in ages if age >= edge]
        p_value = _chance_late(len(late), of, waits.share_after(edge)) * tests
        share = waits.share_after(min(late))
        sentence = _sentence(len(late), of, f"only after {duration(min(late))}", share)
        yield Pattern("uptime", f">={int(min(late))}", len(late), of, share, p_value, sentence)
    for edge in _EARLY_SECONDS:
        hits, share = sum(age < edge for age in ages), 1 - waits.share_after(edge)
        sentence = _sentence(hits, of, f"within {duration(edge)}", share)
        yield Pattern(
            "uptime", f"<{edge}", hits, of, share, chance(hits, of, share) * tests, sentence
        )


def _chance_late(late: int, of: int, share: float) -> float:
    """Give the p-value of so many late hits. The last is left out: it may have ended the wait."""
    return chance(late - 1, of - 1, share)


def _sentence(hits: int, of: int, when: str, share: float) -> str:
    return (
        f"{hits:,} of {of:,} starts that failed did so {when}, "
        f"against {percent(share)} of healthy uptime."
    )


def _doubts(firsts: Sequence[Hit], waits: _Waits) -> str:
    doubts = ""
    steps = sorted(map(_step, firsts))
    p_values = (
        _chance_late(len(steps) - at, len(steps), waits.share_after(step))
        for at, step in list(enumerate(steps))[:: len(steps) // 8 + 1]
    )
    if min(p_values) >= FALSE_ALARM_RATE:
        noun = words_of(firsts[0].record.environment).step
        doubts += f" Counted in {noun}s they were not late, so the traffic may have been."
    starts = [hit.time - (hit.uptime or 0) for hit in firsts]
    if 4 * (max(starts) - min(starts)) < min(hit.uptime or 0 for hit in firsts):
        doubts += " They started together, so an event at that time would explain it too."
    return doubts


def _step(hit: Hit) -> int:
    return max(min(hit.step, 1 << 63), 0)
