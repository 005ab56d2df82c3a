"""What a replay found, as the keys of `replay --json` and as a conclusion in a few sentences."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata

from nanprobe.engines.profile import profile_of, recorded_versions, release_of
from nanprobe.incident import Cause
from nanprobe.incident.record import Record
from nanprobe.operations import kind_named
from nanprobe.operations.spec import Operation
from nanprobe.operations.summary import describe_site
from nanprobe.replay.compare import Comparison
from nanprobe.replay.what_ifs import WhatIf
from nanprobe.text import counted

_SUSPECTED = (Cause.PADDING_LEAK, Cause.CACHE_TAIL)


@dataclass(frozen=True)
class Difference:
    package: str
    recorded: str
    installed: str


def differences(record: Record) -> list[Difference]:
    found = []
    for package, recorded in recorded_versions(record).items():
        try:
            installed = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
        # torch names its CUDA build in `__version__`, and not always in its metadata.
        if recorded != installed and recorded.partition("+")[0] != installed:
            found.append(Difference(package, recorded, installed))
    return found


@dataclass(frozen=True)
class KernelRun:
    verdict: str  # reproduced, not_reproduced or unavailable
    kernel: str | None = None  # its name for --backend
    reason: str | None = None  # why it is unavailable
    crashed: bool = False
    runs: int = 0
    failures: int = 0
    flag: str | None = None  # makes the engine use this kernel
    notes: list[str] = field(default_factory=list)  # how the call differs from the recorded one


@dataclass(frozen=True)
class ReplayResult:
    id: str
    reference: str
    native: str
    conclusion: str
    native_reason: str | None
    reference_details: Comparison
    native_details: KernelRun
    what_if: list[WhatIf] = field(default_factory=list)
    backend: KernelRun | None = None  # the one that --backend named
    versions_differ: list[Difference] = field(default_factory=list)


def conclude(record: Record, operation: Operation, result: ReplayResult) -> str:
    sentences = [
        _reference(record, result),
        *_kernel(record, result),
        *_cures(operation, result),
        *_other_backend(record, result),
        *_versions(result),
    ]
    return " ".join(sentences)


def _reference(record: Record, result: ReplayResult) -> str:
    comparison = result.reference_details
    if comparison.verdict == "unavailable":
        return f"The reference cannot run, because {comparison.reason}."
    site = describe_site(record.origin)
    if record.cause in (Cause.MANUAL, Cause.MISMATCH) and comparison.verdict == "finite":
        asked = "This call was captured on request. " if record.cause == Cause.MANUAL else ""
        return f"{asked}The output of {site} is finite{_agreement(comparison)}."
    special = kind_named(record.origin.kind).conclusion_if_computed
    if special and record.cause == Cause.COMPUTED:
        return special.format(what=site) + "."
    if record.cause in (Cause.BAD_INPUT, Cause.BAD_WEIGHT, Cause.CACHE):
        too = "is non-finite too" if comparison.verdict == "non_finite" else "is finite"
        where = "at the weights" if record.cause == Cause.BAD_WEIGHT else "upstream of this site"
        return f"The reference {too}. The operands were already bad, so look {where}."
    if record.cause == Cause.MASKED_ROW:
        return "A row is fully masked, and no kernel can give it a softmax. Look at the mask."
    if comparison.verdict == "non_finite":
        return (
            f"The reference is non-finite too, from {comparison.first_bad_stage} on, so these "
            "operands have no finite result in float32. The kernel may be innocent."
        )
    if comparison.beyond_range:
        return (
            f"The reference is finite in float32, but its {comparison.beyond_range} is beyond the "
            "range of the kernel's dtype. This is an overflow, which a wider dtype would avoid."
        )
    if result.native == "not_reproduced":
        return f"The reference is finite on the operands of {site}."
    if result.native == "reproduced":
        return f"The reference is finite on the same operands, so the kernel is at fault: {site}."
    return (
        f"The reference is finite on the same operands, which points to the kernel: {site}. "
        "That is unconfirmed, because no run of the kernel finished here."
    )


def _agreement(comparison: Comparison) -> str:
    if (found := comparison.agreement) is None:
        return ", and so is the reference"
    verdict = ", and agrees with" if found.agrees else ", but disagrees with"
    return (
        f"{verdict} the reference: its relative error reaches {found.error:.2g} ({found.where}), "
        f"where {found.format} allows {found.tolerance}"
    )


def _kernel(record: Record, result: ReplayResult) -> Iterator[str]:
    run = result.native_details
    runs = counted(run.runs, "run")
    if run.crashed:
        yield f"The kernel neither passed nor failed: {run.reason}."
    elif record.cause == Cause.MANUAL and run.runs:
        verdict = f"fails in {run.failures} of" if run.failures else "passes in"
        yield f"Replayed, the kernel {verdict} {runs}."
    elif run.verdict == "not_reproduced":
        yield (
            f"The fault was not reproduced from these operands in {runs} of the kernel; a "
            "race or hidden state is possible."
        )
    elif run.failures < run.runs:
        yield f"The kernel fails in {run.failures} of {runs}, so a race is suspected."
    elif run.failures:
        steady = f" in all {run.runs} runs, so the fault is steady" if run.runs > 1 else ""
        yield f"The kernel reproduces it{steady}."
    elif record.cause in _SUSPECTED:
        yield f"The cause {record.cause} stays a suspicion until a what-if runs on the kernel."


def _cures(operation: Operation, result: ReplayResult) -> Iterator[str]:
    changes = {change.name: change for change in operation.replay.what_ifs}
    for each in result.what_if:
        if each.cures:
            change = changes[each.name]
            where = " in the reference" if each.ran_on == "reference" else ""
            yield f"{change.action.capitalize()} cures it{where}, so {change.meaning}."
    if result.what_if and all(each.cures is False for each in result.what_if):
        is_native = any(each.ran_on == "native" for each in result.what_if)
        yield f"No what-if cures it{'' if is_native else ' in the reference'}."


def _other_backend(record: Record, result: ReplayResult) -> Iterator[str]:
    if (run := result.backend) is None:
        return
    if run.verdict == "unavailable":
        yield f"The other backend gives no answer, because {run.reason}."
    elif run.failures:
        yield f"{run.kernel} fails on them too, in {run.failures} of {counted(run.runs, 'run')}."
    elif (
        run.flag is None
        or run.kernel == result.native_details.kernel
        or record.cause == Cause.MANUAL
    ):
        yield f"{run.kernel} passes on the same operands."
    else:
        how = "avoids" if result.native == "reproduced" else "may avoid"
        spelling = ""
        if release_of(record) != (profile := profile_of(record.environment)).release:
            spelling = " That is the flag of {} {}.{}.".format(profile.title, *profile.release)
        yield f"{run.kernel} passes on the same operands, so {run.flag} {how} the fault.{spelling}"


def _versions(result: ReplayResult) -> Iterator[str]:
    if result.versions_differ:
        pairs = (
            f"{each.package} was {each.recorded} on the server and is {each.installed} here"
            for each in result.versions_differ
        )
        yield f"The versions differ: {'; '.join(pairs)}."
