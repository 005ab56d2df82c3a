"""Runs a snapshot's operands again, and says what that shows."""

import contextlib
from dataclasses import replace

from nanprobe.engines.profile import profile_of
from nanprobe.errors import UnavailableError
from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations import operation_of
from nanprobe.operations.common.call import Kernel
from nanprobe.replay import what_ifs
from nanprobe.replay.compare import Comparison, compare
from nanprobe.replay.result import KernelRun, ReplayResult, conclude, differences
from nanprobe.replay.runners import (
    Baseline,
    CrashError,
    KernelRunner,
    Progress,
    ReferenceRunner,
    at_full_size,
    named_kernel,
    recorded_kernel,
)


def replay(
    record: Record,
    snapshot: Snapshot | None,
    progress: Progress,
    *,
    repeat: int = 1,
    backend: str | None = None,
) -> ReplayResult:
    """Run the reference, the kernel and the what-ifs. `progress` gets (done, total) per phase."""
    if snapshot is None:
        return _without_snapshot(record, backend)
    other = named_kernel(backend, snapshot) if backend else None
    comparison = compare(snapshot, progress)
    run, failing = run_kernel(None, record, snapshot, repeat, progress)
    # Before the what-ifs, since a crash in one of those may leave the GPU unusable.
    other_run = run_kernel(other, record, snapshot, repeat, progress)[0] if other else None
    baselines = [each for each in (failing, run_reference(snapshot, comparison)) if each]
    tried, stopped_failing = what_ifs.try_all(
        record, snapshot, baselines, progress, has_kernel_run=run.runs > 0
    )
    if stopped_failing:
        run = replace(run, runs=run.runs + 1)
    has_run = any(each and (each.runs or each.crashed) for each in (run, other_run))
    result = ReplayResult(
        id=record.id,
        reference=comparison.verdict,
        native=run.verdict,
        conclusion="",
        native_reason=run.reason,
        reference_details=comparison,
        native_details=run,
        what_if=tried,
        backend=other_run,
        versions_differ=differences(record) if has_run else [],
    )
    return replace(result, conclusion=conclude(record, operation_of(snapshot), result))


def run_kernel(
    kernel: Kernel | None,
    record: Record,
    snapshot: Snapshot,
    repeat: int,
    progress: Progress | None,
) -> tuple[KernelRun, Baseline | None]:
    """Run a kernel, by default the recorded one. Also return it as a baseline, if it fails."""
    try:
        kernel = kernel or recorded_kernel(record, snapshot)
        runner = KernelRunner(kernel, record, repeat, progress)
        runner.find_device()  # before the work of rebuilding
        whole, notes = at_full_size(record, snapshot)
        outcome = runner.run(whole)
    except UnavailableError as error:
        crashed = isinstance(error, CrashError)
        return KernelRun("unavailable", kernel.name if kernel else None, str(error), crashed), None
    run = KernelRun(
        "reproduced" if outcome.failures else "not_reproduced",
        kernel.name,
        runs=outcome.runs,
        failures=outcome.failures,
        flag=profile_of(record.environment).kernel_flags.get(kernel.name),
        notes=notes + outcome.notes,
    )
    return run, Baseline(runner, whole, outcome) if outcome.failures else None


def run_reference(snapshot: Snapshot, comparison: Comparison | None = None) -> Baseline | None:
    """Return the reference as a baseline if it fails. A `comparison` may show that it does not."""
    if comparison and comparison.verdict != "non_finite" and not comparison.beyond_range:
        return None
    with contextlib.suppress(UnavailableError):
        if (outcome := (runner := ReferenceRunner()).run(snapshot)).failures:
            return Baseline(runner, snapshot, outcome)
    return None


def _without_snapshot(record: Record, backend: str | None) -> ReplayResult:
    reason = " ".join(["this incident has no snapshot.", *record.snapshot.notes]).removesuffix(".")
    run = KernelRun("unavailable", reason=reason)
    return ReplayResult(
        id=record.id,
        reference="unavailable",
        native="unavailable",
        conclusion=f"Nothing can be replayed, because {reason}.",
        native_reason=reason,
        reference_details=Comparison("unavailable", reason),
        native_details=run,
        backend=run if backend else None,
    )
