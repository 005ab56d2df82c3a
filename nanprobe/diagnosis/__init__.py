"""From evidence to a cause."""

from dataclasses import dataclass

from nanprobe.diagnosis import damage, operands, overflow, weights
from nanprobe.incident.snapshot import Snapshot


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: list[str]


@dataclass(frozen=True)
class Sighting:
    """What the ledger saw, which is known even without a snapshot."""

    bad_input: bool
    last_clean_site: str | None


def diagnose(sighting: Sighting, snapshot: Snapshot | None) -> Finding:
    """Where several causes fit, the first one tried here wins."""
    if snapshot is None:
        if sighting.bad_input:
            return Finding("bad_input", ["An input was already non-finite.", _bracket(sighting)])
        return Finding("unknown", ["The operands were not kept, so they cannot be examined."])

    seen = damage.in_outputs(snapshot)
    if found := weights.bad_weights(snapshot):
        return Finding("bad_weight", seen + found)
    if (found := operands.bad_inputs(snapshot)) or sighting.bad_input:
        found = found or ["An input was already non-finite, in a part that was not kept."]
        return Finding("bad_input", [*seen, *found, _bracket(sighting)])
    if found := operands.bad_cache(snapshot):
        return Finding("cache", seen + found)
    if missing := operands.missing(snapshot):
        return Finding("unknown", seen + missing)
    overflowed, reasons = overflow.examine(snapshot)
    finite = "The saved operands of the bad rows are finite."
    return Finding("overflow" if overflowed else "computed", [*seen, finite, *reasons])


def _bracket(sighting: Sighting) -> str:
    if sighting.last_clean_site is None:
        return "No site ran before this one on this rank, so it arose before the first probe."
    return f"It arose between {sighting.last_clean_site}, the last clean site, and this one."
