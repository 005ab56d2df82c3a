"""The statistical tests, and the rule for calling something a pattern.

scipy has the two tails, but is too heavy a dependency for them.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

MIN_CASES = 5
FALSE_ALARM_RATE = 0.01  # for a whole run, over all groups, dimensions and thresholds
_MIN_SHARE = 0.25
_MIN_ODDS_RATIO = 3  # with thousands of hits, a baseline's small errors would be significant


@dataclass(frozen=True)
class Pattern:
    dimension: str
    value: str
    hits: int
    of: int
    baseline: float
    p_value: float
    sentence: str


@dataclass
class Search:
    """The patterns found in one dimension of one group, with p-values corrected within it."""

    dimension: str
    state: str  # "tested", "too_few", "no_baseline", or "fixed" if there is nothing to compare
    candidates: list[Pattern] = field(default_factory=list)


def chance(hits: int, of: int, expected: float) -> float:
    """Give the p-value of so many hits where the share `expected` is due, or 1 for a small excess.

    Where hits differ in their chances, `expected` is the mean, and the result an upper bound.
    """
    is_strong = hits * (1 - expected) >= _MIN_ODDS_RATIO * (of - hits) * expected
    if not is_strong or hits < max(_MIN_SHARE * of, expected * of + 1):
        return 1.0
    if expected <= 0:
        return 0.0
    inside, outside = math.log(expected), math.log1p(-expected)
    return _tail(lambda k: _log_choose(of, k) + k * inside + (of - k) * outside, hits, of)


def chance_among(hits: int, drawn: int, marked: int, total: int) -> float:
    """Give Fisher's exact p-value for `hits` or more marked ones among `drawn` of `total`."""
    if hits * total <= drawn * marked:
        return 1.0
    ways = _log_choose(total, drawn)
    return _tail(
        lambda k: _log_choose(marked, k) + _log_choose(total - marked, drawn - k) - ways,
        hits,
        min(drawn, marked),
    )


def strongest(patterns: Iterable[Pattern]) -> list[Pattern]:
    return sorted(patterns, key=lambda each: (each.p_value, -each.hits, each.baseline))[:1]


def percent(share: float) -> str:
    """Format a share as a percentage, without rounding it to none or all."""
    if 0 < share < 0.001:
        return "under 0.1%"
    if 0.99 < share < 1:
        return "over 99%"
    return f"{share:.1%}" if 0 < share < 0.01 else f"{share:.0%}"


def _tail(log_chance: Callable[[int], float], first: int, last: int) -> float:
    total = 0.0
    for count in range(first, last + 1):
        total += (term := math.exp(log_chance(count)))
        if term <= total * 1e-12:  # past the mean, the terms only fall
            break
    return min(total, 1.0)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
