"""Changes one thing about a failing call at a time, and sees which changes cure it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import UnavailableError, fitting
from nanprobe.replay import edits, requests
from nanprobe.replay.trials import Baseline, Progress

Edit = Callable[[Snapshot], Snapshot | None]
_BY_CHANCE = 0.01  # how likely an intermittent fault may be to pass all of a cure's runs

# What each one does, and what it means if that cures the fault.
WORDING = {
    "zero_padding": ("zeroing the padding rows", "padding leaks into live rows"),
    "zero_cache_tail": (
        "zeroing the cache's tails and null block",
        "the kernel reads KV slots past a request's length",
    ),
    "contiguous": ("a contiguous copy of the operands", "the kernel mishandles their strides"),
    "wider_dtype": ("a wider dtype", "the fault depends on the dtype's range"),
    "request_alone": ("running the bad request alone", "the fault depends on the batch"),
    "low_block_ids": ("moving the blocks to low ids", "an offset into the cache may wrap"),
}


@dataclass(frozen=True)
class WhatIf:
    name: str
    cures: bool | None  # None if that cannot be told
    ran_on: str | None = None  # native or reference
    reason: str | None = None  # why it cannot be told


def try_all(
    record: Record, snapshot: Snapshot, baselines: list[Baseline], progress: Progress
) -> tuple[list[WhatIf], bool]:
    """Each runs on the first baseline. Also says whether the kernel's failure proved unsteady."""
    if not snapshot.bad_rows:  # a healthy call has nothing to cure
        return [], False
    first = baselines[0] if baselines else None
    plan: list[tuple[str, Edit, Baseline | None]] = [(*each, first) for each in _edits(record)]
    if reference := next((each for each in baselines if each.runner.name == "reference"), None):
        # No kernel takes anything wider than bfloat16, but the reference does.
        plan.append(("wider_dtype", edits.to_float64, reference))
    results: dict[str, WhatIf] = {}
    for done, (name, edit, baseline) in enumerate(plan):
        progress(done, len(plan))
        if name not in results and (result := _try(name, edit, baseline, snapshot)):
            results[name] = result
    found = [results[name] for name in WORDING if name in results]
    if first and any(each.cures for each in found) and _stopped_failing(first):
        reason = "the unchanged call stopped failing too"
        return [replace(e, cures=None, reason=reason) if e.cures else e for e in found], True
    return found, False


def _edits(record: Record) -> Iterator[tuple[str, Edit]]:
    yield "zero_padding", edits.zero_padding
    yield "zero_cache_tail", edits.zero_unused_slots
    yield "contiguous", edits.contiguous
    yield "wider_dtype", edits.to_bfloat16
    yield "request_alone", lambda snapshot: _alone(record, snapshot)
    yield "low_block_ids", edits.low_block_ids


def _alone(record: Record, snapshot: Snapshot) -> Snapshot | None:
    """The padding stays, so that this does not also cure what `zero_padding` would."""
    # A lone row has no row stride, so this would also cure what `contiguous` would.
    if snapshot.operation == "sampler" and edits.contiguous(snapshot):
        return None
    parts = requests.parts_of(record, snapshot)
    if len(parts) < 2:
        return None
    part = requests.with_bad_row(parts, snapshot.bad_rows)
    return requests.cut(snapshot, [part], requests.padding_of(snapshot))


def _try(name: str, edit: Edit, baseline: Baseline | None, recorded: Snapshot) -> WhatIf | None:
    """None if the change does not fit the site."""
    try:
        with fitting():
            if (changed := edit(baseline.snapshot if baseline else recorded)) is None:
                return None
    except UnavailableError:
        return None
    if baseline is None:
        return WhatIf(name, None, reason="no run of the unchanged call failed")
    runner, before = baseline.runner, baseline.outcome
    try:
        after = runner.run(changed)
    except UnavailableError as error:
        return WhatIf(name, None, runner.name, str(error))
    if not after.failures and (1 - before.failures / before.runs) ** after.runs > _BY_CHANCE:
        return WhatIf(name, None, runner.name, "it may have passed by chance; raise --repeat")
    return WhatIf(name, not after.failures, runner.name)


def _stopped_failing(baseline: Baseline) -> bool:
    """After a single run, a race that struck once would make every change look like a cure."""
    if baseline.runner.name != "native" or baseline.outcome.runs > 1:
        return False
    try:
        return not baseline.runner.run(baseline.snapshot).failures
    except UnavailableError:
        return False
