"""Does a snapshot fail? The real kernel and the reference answer in the same form."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from nanprobe import reference
from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference import results
from nanprobe.reference.base import working_dtype

Progress = Callable[[int, int], None]  # is given the work done, and the work in all
JUDGED_ROWS = 64  # by the reference, which would take minutes over a whole prefill


@dataclass
class Outcome:
    runs: int = 0
    failures: int = 0
    bad_rows: list[int] = field(default_factory=list)  # in the first run that failed
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)  # of that run
    notes: list[str] = field(default_factory=list)


class Runner(Protocol):
    name: str  # native or reference

    def run(self, snapshot: Snapshot) -> Outcome:
        """Raises `UnavailableError` if it cannot."""


@dataclass(frozen=True)
class Baseline:
    """A runner on which the unchanged snapshot fails."""

    runner: Runner
    snapshot: Snapshot
    outcome: Outcome


class Reference:
    """It fails if a bad row is non-finite, or holds a value that the kernel's dtype cannot."""

    name = "reference"

    def run(self, snapshot: Snapshot) -> Outcome:
        dtype = torch.float64 if working_dtype(snapshot) == torch.float64 else torch.float32

        def fails(rows: torch.Tensor) -> bool:
            stages = reference.evaluate(snapshot, rows, dtype)
            overflows = results.first_beyond_range(snapshot, stages) is not None
            return overflows or not results.are_finite(stages)

        bad = torch.tensor(snapshot.bad_rows, dtype=torch.int64)
        rows = reference.reach(snapshot, bad).rows[:JUDGED_ROWS]
        if not fails(rows):
            return Outcome(runs=1)
        while len(rows) > 1:
            first, second = rows.tensor_split(2)
            rows = first if fails(first) else second
        return Outcome(runs=1, failures=1, bad_rows=rows.tolist())
