"""Puts a replay's findings in a few sentences, and claims no more than was run."""

from collections.abc import Iterator

from nanprobe.incident.record import Record
from nanprobe.incident.summary import describe_site
from nanprobe.replay.compare import Comparison
from nanprobe.replay.native.release import CURRENT, release_of
from nanprobe.replay.result import KernelRun, Replay
from nanprobe.replay.what_ifs import WORDING

_SUSPECTED = ("padding_leak", "cache_tail")


def conclude(record: Record, result: Replay) -> str:
    sentences = [
        _reference(record, result),
        *_kernel(record, result),
        *_cures(result),
        *_other_backend(record, result),
        *_versions(result),
    ]
    return " ".join(sentences)


def _reference(record: Record, result: Replay) -> str:
    comparison = result.reference_details
    if comparison.verdict == "unavailable":
        return f"The reference cannot run, because {comparison.reason}."
    site = describe_site(record.origin)
    if record.cause in ("manual", "mismatch") and comparison.verdict == "finite":
        asked = "This call was captured on request. " * (record.cause == "manual")
        return f"{asked}The output of {site} is finite{_agreement(comparison)}."
    if record.origin.kind == "kv_write" and record.cause == "computed":
        return f"Finite values were stored as non-finite ones, so {site} is at fault."
    if record.cause in ("bad_input", "bad_weight", "cache"):
        too = "is non-finite too" if comparison.verdict == "non_finite" else "is finite"
        where = "at the weights" if record.cause == "bad_weight" else "upstream of this site"
        return f"The reference {too}. The operands were already bad, so look {where}."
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
    return f"The reference is finite on the same operands, so the kernel is at fault: {site}."


def _agreement(comparison: Comparison) -> str:
    if (found := comparison.agreement) is None:
        return ", and so is the reference"
    verdict = ", and agrees with" if found.agrees else ", but disagrees with"
    return (
        f"{verdict} the reference: its relative error reaches {found.error:.2g} ({found.where}), "
        f"where {found.format} allows {found.tolerance}"
    )


def _kernel(record: Record, result: Replay) -> Iterator[str]:
    run = result.native_details
    if run.crashed:
        yield f"The kernel neither passed nor failed: {run.reason}."
    elif record.cause == "manual" and run.runs:
        verdict = f"fails in {run.failures} of" if run.failures else "passes in"
        yield f"Replayed, the kernel {verdict} {_runs(run)}."
    elif run.verdict == "not_reproduced":
        yield (
            f"The fault was not reproduced from these operands in {_runs(run)} of the kernel; a "
            "race or hidden state is possible."
        )
    elif run.failures < run.runs:
        yield f"The kernel fails in {run.failures} of {_runs(run)}, so a race is suspected."
    elif run.failures:
        steady = f" in all {run.runs} runs, so the fault is steady" if run.runs > 1 else ""
        yield f"The kernel reproduces it{steady}."
    elif record.cause in _SUSPECTED:
        yield f"The cause {record.cause} stays a suspicion until a what-if runs on the kernel."


def _cures(result: Replay) -> Iterator[str]:
    for each in result.what_if:
        if each.cures:
            change, meaning = WORDING[each.name]
            where = " in the reference" if each.ran_on == "reference" else ""
            yield f"{change[0].upper()}{change[1:]} cures it{where}, so {meaning}."
    if result.what_if and all(each.cures is False for each in result.what_if):
        yield "No what-if cures it."


def _other_backend(record: Record, result: Replay) -> Iterator[str]:
    if (run := result.backend) is None:
        return
    if run.verdict == "unavailable":
        yield f"The other backend gives no answer, because {run.reason}."
    elif run.failures:
        yield f"{run.kernel} fails on them too, in {run.failures} of {_runs(run)}."
    elif run.flag is None or run.kernel == result.native_details.kernel or record.cause == "manual":
        yield f"{run.kernel} passes on the same operands."
    else:
        how = "avoids" if result.native == "reproduced" else "may avoid"
        spelling = ""
        if release_of(record) != CURRENT:
            spelling = " That is the flag of vLLM {}.{}.".format(*CURRENT)
        yield f"{run.kernel} passes on the same operands, so {run.flag} {how} the fault.{spelling}"


def _versions(result: Replay) -> Iterator[str]:
    if result.versions_differ:
        pairs = (
            f"{each.package} was {each.recorded} on the server and is {each.installed} here"
            for each in result.versions_differ
        )
        yield f"The versions differ: {'; '.join(pairs)}."


def _runs(run: KernelRun) -> str:
    return f"{run.runs} run{'s' * (run.runs > 1)}"
