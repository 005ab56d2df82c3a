"""Compares the reference's result with the recorded output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from nanprobe import reference
from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.reference import Reach, Stages
from nanprobe.reference.agreement import ROWS, Agreement, Tally

_NO_ROWS = torch.zeros(0, dtype=torch.int64)


@dataclass
class Comparison:
    verdict: str  # finite, non_finite or unavailable
    reason: str | None = None  # why it is unavailable
    rows: int = 0
    bad_rows: int = 0  # of those, the ones recorded as bad
    first_bad_stage: str | None = None
    beyond_range: str | None = None  # the first stage that the kernel's dtype cannot hold
    # These two cover the values that are finite on both sides.
    relative_error: float | None = None  # root-mean-square, over the whole output
    agreement: Agreement | None = None  # row by row, against the format's tolerance
    notes: list[str] = field(default_factory=list)  # on rows that were not judged or compared


def compare(snapshot: Snapshot, progress: Callable[[int, int], None]) -> Comparison:
    """Run the reference. The bad rows give the verdict, or the live rows if none is bad.

    The others show that the reference models the kernel.
    """
    try:
        return _compare(snapshot, progress)
    except UnavailableError as error:
        return Comparison("unavailable", str(error))


def _compare(snapshot: Snapshot, progress: Callable[[int, int], None]) -> Comparison:
    bad = snapshot.bad_row_numbers.unique()
    outputs = snapshot.outputs.values()
    live = torch.cat([_NO_ROWS, *(each.row_numbers() for each in outputs)]).unique()
    live = live[live < snapshot.live_rows]
    asked = bad if len(bad) else live
    judged, others = reference.reach(snapshot, asked), _others(snapshot, live, asked)
    result = Comparison("finite", bad_rows=len(judged.rows) if len(bad) else 0)
    result.notes = _notes(judged, len(asked), "bad rows" if len(bad) else "rows")
    tally, total = Tally(snapshot), len(judged.rows) + len(others)

    def blocks(group: torch.Tensor) -> Iterator[tuple[torch.Tensor, Stages]]:
        for rows in group.split(ROWS) if len(group) else ():
            progress(result.rows, total)
            yield rows, reference.evaluate(snapshot, rows)
            result.rows += len(rows)

    for rows, stages in blocks(judged.rows):
        _judge(result, snapshot, stages)
        tally.add(stages, rows, judged.exact)
    try:
        for rows, stages in blocks(others):
            tally.add(stages, rows)
    except UnavailableError as error:
        result.notes.append(f"Not all of the other rows were compared, because {error}.")
    progress(total, total)
    result.relative_error, result.agreement = tally.overall_error(), tally.agreement()
    return result


def _others(snapshot: Snapshot, live: torch.Tensor, asked: torch.Tensor) -> torch.Tensor:
    try:
        return reference.reach(snapshot, live[~torch.isin(live, asked)]).exact
    except UnavailableError:
        return _NO_ROWS


def _notes(judged: Reach, asked: int, noun: str) -> list[str]:
    notes = []
    if len(judged.rows) < asked:
        notes.append(f"{len(judged.rows):,} of {asked:,} {noun} were judged, because {judged.why}.")
    if len(judged.exact) < len(judged.rows):
        notes.append(f"The reference is approximate and is not compared, because {judged.why}.")
    return notes


def _judge(result: Comparison, snapshot: Snapshot, stages: Stages) -> None:
    result.first_bad_stage = result.first_bad_stage or reference.first_bad(stages)
    if found := reference.first_beyond_range(snapshot, stages):
        result.beyond_range = result.beyond_range or found[0]
    if not reference.are_finite(snapshot, stages):
        result.verdict = "non_finite"
