"""Decides an incident's cause, from what the ledger saw and from the snapshot."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nanprobe.diagnosis import overflow, padding
from nanprobe.diagnosis.overflow import Peak
from nanprobe.incident import Cause, Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations import operation_of
from nanprobe.operations.common.diagnosis import Diagnosis, Finding, describe, describe_all
from nanprobe.text import listed

_WEIGHTS_LISTED = 8
_MAY_BE_AN_ADAPTERS = (
    Cause.BAD_INPUT,
    Cause.PADDING_LEAK,
    Cause.UNKNOWN,
    Cause.OVERFLOW,
    Cause.COMPUTED,
)
_PARAMETER = re.compile(r"The parameter ([^\s\[]+)")  # as every `bad_weights` hook words it


class WeightSearch(NamedTuple):
    """What a look at the weights between two sites found."""

    bad: list[str]
    evidence: list[str]


@dataclass(frozen=True)
class Sighting:
    """What the ledger saw, which is known even without a snapshot."""

    bad_input: bool
    last_clean_site: str | None
    peaks: list[Peak] = field(default_factory=list)  # of the step's earlier sites, in order
    empty_row: bool = False
    unscanned: list[str] = field(default_factory=list)  # sites since the last clean one
    cache_advice: str = ""  # how this engine's KV cache is cleared
    read_spoilt_blocks: bool = False  # that an earlier hit wrote
    # It is slow, so it is called only for a bad input.
    search_weights: Callable[[], WeightSearch] = lambda: WeightSearch([], [])
    # The same for the requests' own adapters, which no snapshot holds. False looks in the site.
    search_adapters: Callable[[bool], WeightSearch] = lambda _: WeightSearch([], [])


def diagnose(sighting: Sighting, snapshot: Snapshot | None) -> Finding:
    """Decide the cause, and gather the sentences that support it."""
    finding = _decide(sighting, snapshot)
    evidence = list(finding.evidence)
    if finding.cause in _MAY_BE_AN_ADAPTERS and not finding.from_other_rank:
        is_upstream = finding.cause is Cause.BAD_INPUT
        bad, lines = sighting.search_adapters(is_upstream)
        evidence += lines[:_WEIGHTS_LISTED]
        if bad:
            finding = Finding(Cause.BAD_WEIGHT, [], weights=bad, weights_are_upstream=is_upstream)
    if finding.cause is Cause.BAD_INPUT and not finding.from_other_rank:
        bad, lines = sighting.search_weights()
        evidence += lines[:_WEIGHTS_LISTED]
        if bad:
            finding = Finding(Cause.BAD_WEIGHT, [], weights=bad, weights_are_upstream=True)
        elif reason := overflow.passed_limit(sighting.peaks):
            finding = Finding(Cause.OVERFLOW, [])
            evidence.append(reason)
    if finding.cause is Cause.CACHE and sighting.cache_advice:
        evidence.append(sighting.cache_advice)
    if snapshot:
        evidence += operation_of(snapshot).diagnosis.notes(snapshot)
    if snapshot and finding.cause is not Cause.PADDING_LEAK:
        evidence += padding.count(snapshot)
    return replace(finding, evidence=evidence + overflow.lead_up(sighting.peaks))


def _decide(sighting: Sighting, snapshot: Snapshot | None) -> Finding:
    """Try each cause in turn. Where several fit, the first one wins."""
    hooks = operation_of(snapshot).diagnosis if snapshot else Diagnosis()
    if snapshot and hooks.decide:
        finding = hooks.decide(snapshot)
        return replace(finding, cause=Cause.EMPTY_ROW) if sighting.empty_row else finding
    if sighting.empty_row:
        return Finding(Cause.EMPTY_ROW, ["Every logit of a row is -Inf, so it has no candidate."])
    if snapshot is None and sighting.read_spoilt_blocks:
        line = "The operands were not kept, but an earlier fault spoilt the KV blocks that it read."
        return Finding(Cause.CACHE, [line])
    if snapshot is None and sighting.bad_input:
        return Finding(Cause.BAD_INPUT, ["An input was already non-finite.", _bracket(sighting)])
    if snapshot is None:
        return Finding(Cause.UNKNOWN, ["The operands were not kept, so they cannot be examined."])

    damage = describe_all(snapshot, snapshot.outputs, snapshot.bad_row_numbers)
    seen = [f"The site's {sentence}" for sentence in damage]
    seen += hooks.context(snapshot)
    if found := hooks.bad_weights(snapshot):
        names = _PARAMETER.findall(" ".join(found))
        return Finding(Cause.BAD_WEIGHT, seen + found, weights=names)
    found = _bad_inputs(snapshot, hooks) or padding.bad_batch_mates(snapshot)
    if found or sighting.bad_input:
        found = found or ["An input was already non-finite, in a part that was not kept."]
        return Finding(Cause.BAD_INPUT, [*seen, *found, _bracket(sighting)])
    if stored := hooks.stored_state(snapshot):
        return replace(stored, evidence=seen + stored.evidence)
    if found := padding.leak(snapshot, hooks):
        return Finding(Cause.PADDING_LEAK, seen + found)
    if doubt := _unread_operands(snapshot):
        return Finding(Cause.UNKNOWN, [*seen, doubt])
    overflowed, reasons = overflow.examine(snapshot)
    seen += ["The saved operands of the bad rows are finite.", *reasons]
    cause = Cause.OVERFLOW if overflowed else Cause.COMPUTED
    return Finding(cause, seen + hooks.inner_faults(snapshot))


def _bad_inputs(snapshot: Snapshot, hooks: Diagnosis) -> list[str]:
    names = [name for name in snapshot.with_role(Role.INPUT) if not snapshot.is_overwritten(name)]
    found = (describe(snapshot, name, hooks.rows_read(snapshot, name)) for name in names)
    return [f"The operand {sentence}" for sentence in found if sentence]


def _unread_operands(snapshot: Snapshot) -> str | None:
    """Say why the operands cannot be called finite, if some of them were not seen."""
    inputs = snapshot.with_role(Role.INPUT)
    if not inputs:
        return "No input of this site was kept, so the fault may have arisen before it."
    if lost := [name for name in inputs if snapshot.is_overwritten(name)]:
        return f"The op ran in place and overwrote {lost[0]}, which may have been bad already."
    if absent := ", ".join(snapshot.omitted):
        return f"The saved operands are finite, but these could not be examined: {absent}."
    return None


def _bracket(sighting: Sighting) -> str:
    """Say between which sites a bad input must have arisen."""
    clean, unscanned = sighting.last_clean_site, sighting.unscanned
    if clean is None and not unscanned:
        return (
            "No watched site ran before this one, so it arose somewhere before the first of them."
        )
    lines = [f"It arose between {clean}, the last clean site, and this one."] if clean else []
    if unscanned:
        sites = listed(unscanned[::-1], 1)
        lines.append(f"The output of {sites} was not scanned, so it may have arisen there.")
    return " ".join(lines)
