"""From evidence to a cause."""

from dataclasses import replace

from nanprobe.diagnosis import (
    attention,
    cache,
    damage,
    experts,
    growth,
    operands,
    overflow,
    padding,
    sampler,
    weights,
)
from nanprobe.diagnosis.finding import Finding, Sighting
from nanprobe.incident.snapshot import Snapshot

__all__ = ["Finding", "Sighting", "diagnose"]


def diagnose(sighting: Sighting, snapshot: Snapshot | None) -> Finding:
    finding = _decide(sighting, snapshot)
    if finding.cause == "bad_input" and (reason := growth.passed_limit(sighting)):
        finding = Finding("overflow", [*finding.evidence, reason])
    notes = attention.notes(snapshot) if snapshot else []
    if snapshot and finding.cause != "padding_leak":
        notes += padding.count(snapshot)
    return replace(finding, evidence=[*finding.evidence, *notes, *growth.lead_up(sighting)])


def _decide(sighting: Sighting, snapshot: Snapshot | None) -> Finding:
    """Where several causes fit, the first one tried here wins."""
    if snapshot is not None and snapshot.operation == "sampler":
        verdict = sampler.examine(snapshot)
        return Finding("empty_row" if sighting.empty_row else verdict.cause, verdict.evidence)
    if sighting.empty_row:
        return Finding("empty_row", ["Every logit of a row is -Inf, so it has no candidate."])
    if snapshot is None:
        if sighting.bad_input:
            return Finding("bad_input", ["An input was already non-finite.", _bracket(sighting)])
        return Finding("unknown", ["The operands were not kept, so they cannot be examined."])

    seen = damage.in_outputs(snapshot) + experts.involved(snapshot)
    if found := weights.bad_weights(snapshot):
        return Finding("bad_weight", seen + found)
    found = operands.bad_inputs(snapshot) or padding.bad_batch_mates(snapshot)
    if found or sighting.bad_input:
        found = found or ["An input was already non-finite, in a part that was not kept."]
        return Finding("bad_input", [*seen, *found, _bracket(sighting)])
    if in_cache := cache.examine(snapshot):
        return replace(in_cache, evidence=seen + in_cache.evidence)
    if found := padding.leak(snapshot):
        return Finding("padding_leak", seen + found)
    if missing := operands.missing(snapshot):
        return Finding("unknown", seen + missing)
    overflowed, reasons = overflow.examine(snapshot)
    reasons += experts.broken_routing(snapshot)
    finite = "The saved operands of the bad rows are finite."
    return Finding("overflow" if overflowed else "computed", [*seen, finite, *reasons])


def _bracket(sighting: Sighting) -> str:
    clean, unscanned = sighting.last_clean_site, sighting.unscanned
    if clean is None and not unscanned:
        return "No site ran before this one on this rank, so it arose before the first probe."
    lines = [f"It arose between {clean}, the last clean site, and this one."] if clean else []
    if unscanned:
        sites = unscanned[-1] + (f" and {len(unscanned) - 1} more" if unscanned[1:] else "")
        lines.append(f"The output of {sites} was not scanned, so it may have arisen there.")
    return " ".join(lines)
