"""Patterns in the requests: phase, KV length and batch size.

Each hit is compared with its own worker's healthy traffic, so that a bad worker with unusual
traffic is not taken for a bad kind of request.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nanprobe.engines.profile import words_of
from nanprobe.incident.record import Cell
from nanprobe.operations import kind_named
from nanprobe.triage.hits import Hit, of_new_requests, one_per_burst
from nanprobe.triage.statistics import MIN_CASES, Pattern, Search, chance, percent, strongest

_PHASES = ("decode", "prefill")


class _Case(NamedTuple):
    """One bad step. It is in a class only if all its bad requests are, which is the safe side."""

    hit: Hit
    phase: str | None  # of the healthy requests to compare it with; None for all
    low: int
    high: int


class _Baseline:
    """The share of the cases that each value should get, if the value made no difference."""

    def __init__(self, cases: Sequence[_Case], value_of: Callable[[Cell], int]) -> None:
        self.cases: list[_Case] = []
        self.words = words_of(cases[0].hit.record.environment)
        self._healthy: dict[int, float] = defaultdict(float)
        self._by_request: dict[int, float] = defaultdict(float)
        self._by_step: dict[int, float] = defaultdict(float)
        strata = defaultdict(list)
        for case in cases:
            strata[case.hit.life.id, case.phase].append(case)
        for (_, phase), alike in strata.items():
            cells = [cell for cell in alike[0].hit.life.cells if phase in (None, cell.phase)]
            if cells:
                self._add(alike, cells, value_of)
        self._spans = Counter((case.low, case.high) for case in self.cases)

    def _add(self, cases: list[_Case], cells: list[Cell], value_of: Callable[[Cell], int]) -> None:
        self.cases += cases
        requests: dict[int, float] = defaultdict(float)
        steps: dict[int, float] = defaultdict(float)
        for cell in cells:
            value = value_of(cell)
            requests[value] += cell.served
            steps[value] += cell.served / max(cell.batch_size, 1)
        _spread(self._healthy, requests, len(cases))
        # The hits were traffic too. Without them, a short history would make anything look rare.
        for case in cases:
            for value in (case.low, case.high):
                requests[value] += 0.5
                steps[value] += 0.5
        _spread(self._by_request, requests, len(cases))
        _spread(self._by_step, steps, len(cases))

    @property
    def values(self) -> list[int]:
        return sorted(self._by_request)

    def test(self, low: int, high: int) -> tuple[int, float, float]:
        """Give the count of cases from `low` to `high`, the healthy share there, and the
        p-value."""
        healthy, *expected = (
            min(sum(v for key, v in shares.items() if low <= key <= high) / len(self.cases), 1)
            for shares in (self._healthy, self._by_request, self._by_step)
        )
        hits = sum(n for (least, most), n in self._spans.items() if low <= least and most <= high)
        # A fault may strike requests at random, or steps. A pattern has to beat both.
        return hits, healthy, chance(hits, len(self.cases), max(expected))


def search_traffic(hits: Sequence[Hit]) -> Iterator[Search]:
    fresh = list(of_new_requests(hits))
    # Where everything fails, each request does so in its prefill, and in whatever batch there is.
    calm = [hit for hit in fresh if not hit.in_storm]
    if kind_named(hits[0].record.origin.kind).has_one_phase:
        yield Search("phase", "fixed")
    else:
        yield _search("phase", [_phase_case(hit) for hit in calm], _phase_of_cell, _phase_patterns)
    yield _search("kv_len", [_length_case(hit) for hit in fresh], lambda c: c.kv_len, _by_length)
    sized = one_per_burst(hit for hit in calm if hit.batch_size > 0)
    yield _search(
        "batch_size", [_size_case(hit) for hit in sized], lambda c: c.batch_size, _by_size
    )


def _search(
    dimension: str,
    cases: Sequence[_Case],
    value_of: Callable[[Cell], int],
    patterns: Callable[[_Baseline], Iterator[Pattern]],
) -> Search:
    if len(cases) < MIN_CASES:
        return Search(dimension, "too_few")
    baseline = _Baseline(cases, value_of)
    if len(baseline.cases) < MIN_CASES:
        return Search(dimension, "no_baseline")
    return Search(dimension, "tested", strongest(patterns(baseline)))


def _phase_patterns(baseline: _Baseline) -> Iterator[Pattern]:
    of = len(baseline.cases)
    for value, phase in enumerate(_PHASES):
        hits, share, p_value = baseline.test(value, value)
        name = baseline.words.name_phase(phase)
        sentence = f"{hits:,} of {of:,} were {name}s, against {percent(share)} of healthy traffic."
        yield Pattern("phase", phase, hits, of, share, p_value * len(_PHASES), sentence)


def _by_length(baseline: _Baseline) -> Iterator[Pattern]:
    lengths = Counter(case.hit.requests[0].kv_len for case in baseline.cases)
    [(_, most)] = lengths.most_common(1)
    doubt = f" {most:,} had the same length, so they may be one prompt sent again."
    return _thresholds(
        baseline, "kv_len", baseline.words.length, doubt * (2 * most > len(baseline.cases))
    )


def _by_size(baseline: _Baseline) -> Iterator[Pattern]:
    return _thresholds(baseline, "batch_size", "batch size", "")


def _thresholds(baseline: _Baseline, dimension: str, name: str, doubt: str) -> Iterator[Pattern]:
    values, of = baseline.values, len(baseline.cases)
    words = baseline.words
    phases = {words.name_phase(case.phase or "") for case in baseline.cases}
    alike = f"{phases.pop()}s" if len(phases) == 1 else f"{words.request}s in their {words.phase}"
    healthy = f"healthy {alike}"
    for edge in values[1:]:
        for sign, low, high in (("≥", edge, values[-1]), ("<", values[0], edge - 1)):
            hits, share, p_value = baseline.test(low, high)
            sentence = f"{hits:,} of {of:,} had {name} {sign} {edge}, against {percent(share)} of "
            p_value *= 2 * len(values[1:])
            value = f"{sign.replace('≥', '>=')}{edge}"
            yield Pattern(
                dimension, value, hits, of, share, p_value, f"{sentence}{healthy}.{doubt}"
            )


def _phase_case(hit: Hit) -> _Case:
    values = [request.phase == _PHASES[1] for request in hit.requests]
    return _Case(hit, None, min(values), max(values))


def _phase_of_cell(cell: Cell) -> int:
    return cell.phase == _PHASES[1]


def _length_case(hit: Hit) -> _Case:
    phase = hit.requests[0].phase
    lengths = [_rounded(request.kv_len) for request in hit.requests if request.phase == phase]
    return _Case(hit, phase, min(lengths), max(lengths))


def _size_case(hit: Hit) -> _Case:
    return _Case(hit, hit.requests[0].phase, _rounded(hit.batch_size), _rounded(hit.batch_size))


def _rounded(number: int) -> int:
    """Round down to a power of two, as the healthy counts are."""
    return 1 << min(number.bit_length() - 1, 62) if number > 0 else 0


def _spread(shares: dict[int, float], counts: dict[int, float], cases: int) -> None:
    total = sum(counts.values())
    for value, count in counts.items():
        shares[value] += cases * count / total
