"""Samples, their spread, and the table that docs/reference/performance.md holds."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

_SCALES = {"µs": 1e6, "ms": 1e3, "%": 100, "MiB": 2**-20, "GiB": 2**-30, "GB/s": 1e-9}
TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Figure:
    """Samples in the unit that they are shown in."""

    samples: list[float]
    unit: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def short(self) -> str:
        return _with_unit(self.median, self.unit)

    def __str__(self) -> str:
        if len(set(self.samples)) == 1:
            return self.short
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return f"{self.short} ({_number(low)} to {_number(high)})"


def figure(samples: Iterable[float], unit: str = "") -> Figure:
    """From seconds, bytes or plain ratios."""
    return Figure([sample * _SCALES.get(unit, 1) for sample in samples], unit)


def ratios(samples: Sequence[float], baseline: Sequence[float], unit: str = TIMES) -> Figure:
    """Each sample against the baseline of its own round."""
    return figure((each / base for each, base in zip(samples, baseline, strict=True)), unit)


@dataclass(frozen=True)
class Row:
    measure: str
    figure: Figure | None  # None if it could not be measured here
    at_most: float | None = None
    at_least: float | None = None
    beside: dict[str, Figure] = field(default_factory=dict)
    unit: str = ""  # of the target, where there is no figure

    @property
    def verdict(self) -> str:
        if self.figure is None:
            return ""
        if self.at_most is not None:
            return "met" if self.figure.median <= self.at_most else "**missed**"
        if self.at_least is not None:
            return "met" if self.figure.median >= self.at_least else "**missed**"
        return ""

    def cells(self) -> list[str]:
        unit = self.figure.unit if self.figure else self.unit
        bounds = {"≤": self.at_most, "≥": self.at_least}.items()
        target = [f"{sign} {_with_unit(each, unit)}" for sign, each in bounds if each is not None]
        beside = "; ".join(f"{name} {each.short}" for name, each in self.beside.items())
        measured = str(self.figure or "not measured")
        return [self.measure, "".join(target), measured, self.verdict, beside]


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


HEADING = "\n".join(
    map(line, [["Measure", "Target", "Median (quartiles)", "Verdict", "Beside"], ["---"] * 5])
)


def timed(run: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    return seconds


def paired(
    variants: Mapping[str, Callable[[], float]],
    seconds: float,
    at_least: int = 3,
    *,
    is_warm: bool = False,
) -> dict[str, list[float]]:
    """Runs every variant once a round, in alternating order, after one round to warm up."""
    for run in () if is_warm else variants.values():
        run()
    samples: dict[str, list[float]] = {name: [] for name in variants}
    order, rounds, deadline = list(variants), 0, time.monotonic() + seconds
    while rounds < at_least or time.monotonic() < deadline:
        for name in order:
            samples[name].append(variants[name]())
        order.reverse()
        rounds += 1
    return samples


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _with_unit(value: float, unit: str) -> str:
    return _number(value) + (unit if unit in ("", "%", TIMES) else f" {unit}")
