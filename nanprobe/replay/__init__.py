"""Runs a snapshot's operands again, and says what that shows."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.incident.summary import describe_site
from nanprobe.replay.compare import Comparison, compare


@dataclass(frozen=True)
class Replay:
    """Its fields are the keys of `nanprobe replay --json`."""

    id: str
    reference: str
    native: str
    conclusion: str
    native_reason: str
    reference_details: Comparison
    what_if: list[dict[str, object]] = field(default_factory=list)


def replay(
    record: Record, snapshot: Snapshot | None, progress: Callable[[int, int], None]
) -> Replay:
    """`progress` is given the rows done and the rows in all."""
    if snapshot is None:
        reason = " ".join(["this incident has no snapshot.", *record.snapshot.notes])
        comparison = Comparison("unavailable", reason.removesuffix("."))
    else:
        comparison = compare(snapshot, progress)
    return Replay(
        id=record.id,
        reference=comparison.verdict,
        native="unavailable",
        conclusion=_conclude(record, comparison),
        native_reason="replay runs the reference only, not the GPU kernel",
        reference_details=comparison,
    )


def _conclude(record: Record, comparison: Comparison) -> str:
    if comparison.verdict == "unavailable":
        return f"The reference cannot run, because {comparison.reason}."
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
    return (
        "The reference is finite on the same operands, so the kernel is at fault: "
        f"{describe_site(record.origin)}."
    )
