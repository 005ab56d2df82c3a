"""Changes one thing about a failing call at a time, and sees which changes cure it."""

from dataclasses import dataclass, replace

from nanprobe.errors import UnavailableError
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations import operation_of
from nanprobe.operations.common.reference import fitting
from nanprobe.operations.common.replay import WIDER_DTYPE, Change, to_float64
from nanprobe.replay.runners import Baseline, Progress

_NOT_RUN = "not tried: the kernel did not run, and the reference shows no fault"
_BY_CHANCE = 0.01  # how likely an intermittent fault may be to pass all of a cure's runs


@dataclass(frozen=True)
class WhatIf:
    name: str
    cures: bool | None  # None if that cannot be told
    ran_on: str | None = None  # native or reference
    reason: str | None = None  # why it cannot be told


def try_all(
    record: Record,
    snapshot: Snapshot,
    baselines: list[Baseline],
    progress: Progress,
    *,
    has_kernel_run: bool,
) -> tuple[list[WhatIf], bool]:
    """Run each what-if on the first baseline. Also say whether the failure proved unsteady."""
    if not snapshot.bad_rows:  # a healthy call has nothing to cure
        return [], False
    first = baselines[0] if baselines else None
    changes = operation_of(snapshot).replay.what_ifs
    plan = [(change, first) for change in changes]
    if reference := next((each for each in baselines if each.runner.name == "reference"), None):
        # No kernel takes anything wider than bfloat16, but the reference does.
        plan.append((replace(WIDER_DTYPE, edit=to_float64), reference))
    results: dict[str, WhatIf] = {}
    for done, (change, baseline) in enumerate(plan):
        progress(done, len(plan))
        if change.name not in results and (result := _try(change, baseline, record, snapshot)):
            results[change.name] = result
    found = [results[change.name] for change in changes if change.name in results]
    if first is None:
        reason = "no run of the unchanged call failed" if has_kernel_run else _NOT_RUN
        return [replace(each, reason=reason) for each in found], False
    if any(each.cures for each in found) and _stopped_failing(first):
        reason = "the unchanged call stopped failing too"
        return [replace(e, cures=None, reason=reason) if e.cures else e for e in found], True
    return found, False


def _try(
    change: Change, baseline: Baseline | None, record: Record, recorded: Snapshot
) -> WhatIf | None:
    """Run one what-if. Return None if it would change nothing in this snapshot."""
    try:
        with fitting():
            changed = change.edit(baseline.snapshot if baseline else recorded, record)
    except UnavailableError:
        return None
    if changed is None:
        return None
    if baseline is None:
        return WhatIf(change.name, None)
    runner, before = baseline.runner, baseline.outcome
    try:
        after = runner.run(changed)
    except UnavailableError as error:
        return WhatIf(change.name, None, runner.name, str(error))
    if not after.failures and (1 - before.failures / before.runs) ** after.runs > _BY_CHANCE:
        return WhatIf(
            change.name, None, runner.name, "it may have passed by chance; raise --repeat"
        )
    return WhatIf(change.name, not after.failures, runner.name)


def _stopped_failing(baseline: Baseline) -> bool:
    """Run the unchanged call again. After a race that struck once, anything looks like a cure."""
    if baseline.runner.name != "native" or baseline.outcome.runs > 1:
        return False
    try:
        return not baseline.runner.run(baseline.snapshot).failures
    except UnavailableError:
        return False
