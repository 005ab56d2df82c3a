"""Says which experts an MoE's bad rows used, and what was wrong with their routing or weights."""

import re
from collections.abc import Iterator

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident import Cause, Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, magnitudes, non_finite
from nanprobe.operations.common.diagnosis import (
    Diagnosis,
    Finding,
    describe,
    describe_all,
    weight_faults,
)
from nanprobe.operations.moe import MOE, routing
from nanprobe.text import numbered

_NAMED_ROWS = 4
_EXPERTS = "experts."
_OWN_WORK = ("shared_output", "router_logits", "topk_weights")
_ONE_EXPERT = re.compile(r"experts\.(\d+)\.(.+)")


def _experts_used(snapshot: Snapshot) -> list[str]:
    try:
        by_row = routing.experts_of_bad_rows(snapshot)
        here = routing.local_places(snapshot)
    except UnavailableError as error:
        return [f"The experts of the bad rows are not known, because {error}."]
    routed = {row: experts for row, experts in by_row.items() if experts}
    if not routed:
        return []
    named = [f"row {row} went to {_all_of(routed[row])}" for row in list(routed)[:_NAMED_ROWS]]
    source = "As the router chose" if "topk_ids" in snapshot.tensors else "By the router's logits"
    lines = [f"{source}, {'; '.join(named)}."]
    used = set().union(*routed.values())
    if len(routed) > _NAMED_ROWS:
        which = "The" if len(routed) == len(snapshot.bad_rows) else "The first"
        lines.append(f"{which} {len(routed)} bad rows used {numbered('expert', used)}.")
    if len(routed) > 1 and (common := used.intersection(*routed.values())):
        lines.append(f"All {len(routed)} of those rows used {_all_of(sorted(common))}.")
    if snapshot.scalars.get("rebalanced"):
        lines.append("Experts are rebalanced, so these numbers are slots, not the checkpoint's.")
    if elsewhere := used - here.keys():
        lines.append(f"Other ranks hold {numbered('expert', elsewhere)}.")
    if snapshot.scalars.get("combines_ranks"):
        lines.append(
            "This output includes other ranks' work, and only this rank's weights were examined."
        )
    return lines


def _broken_routing(snapshot: Snapshot) -> list[str]:
    """Say how the routing of the bad rows failed, if it did."""
    bad = snapshot.bad_row_numbers
    names = [name for name in ("router_logits", "topk_weights") if name in snapshot.tensors]
    lines = [f"Before any expert ran, {each}" for each in describe_all(snapshot, names, bad)]
    try:
        return lines + _vanishing(snapshot, bad)
    except UnavailableError:
        return lines


def _vanishing(snapshot: Snapshot, bad: torch.Tensor) -> list[str]:
    if not snapshot.scalars.get("renormalize") or "router_logits" not in snapshot.tensors:
        return []
    rows = snapshot.tensors["router_logits"].held(bad)[: routing.EXAMINED_ROWS]
    if "topk_weights" in snapshot.tensors and not describe(snapshot, "topk_weights", rows):
        return []  # this router coped
    chosen = routing.route(snapshot, rows)
    vanished = ((chosen.scores + chosen.bias) - chosen.bias).sum(1) == 0
    if not vanished.any():
        return []
    opening = f"The routing weights of {numbered('row', rows[vanished].tolist())} vanish"
    score = float(chosen.scores[vanished].max())
    bias = float(chosen.bias[vanished].abs().min())
    if score == 0:
        return [f"{opening}: every chosen score is 0 in float32, so normalising them is 0/0."]
    return [
        f"{opening}: the chosen scores are at most {score:.2g}, which float32 loses beside a bias "
        f"of {bias:.4g}. A kernel that adds the bias, subtracts it again and normalises gets 0/0."
    ]


def _all_of(experts: list[int]) -> str:
    return f"expert{'s' if len(experts) > 1 else ''} {', '.join(map(str, experts))}"


def _skipped_good_rows(snapshot: Snapshot) -> bool:
    """Say whether expert parallelism sent every row that stayed finite to other ranks' experts."""
    if not snapshot.scalars.get("expert_parallel") or snapshot.scalars.get("combines_ranks"):
        return False
    bad = set(snapshot.bad_rows)
    candidates = range(min(snapshot.live_rows, len(bad) + routing.EXAMINED_ROWS))
    try:
        here = routing.local_places(snapshot).keys()
        good = routing.experts_of(snapshot, [row for row in candidates if row not in bad])
    except UnavailableError:
        return False
    return bool(good) and all(here.isdisjoint(chosen) for chosen in good.values())


def _bad_weights(snapshot: Snapshot) -> list[str]:
    names = list(snapshot.with_role(Role.WEIGHT))
    unread = [name for name in names if _is_unread(snapshot, name)]
    found = [line for name in names if name not in unread for line in _faults(snapshot, name)]
    if not found:
        return []
    # The kernel's scales are derived from the unread ones, which have the checkpoint's names.
    sources = (line for name in unread for line in _faults(snapshot, name))
    return [
        *(f"The parameter {line}" for line in found),
        *(f"As loaded from the checkpoint, {line}" for line in sources),
    ]


def _faults(snapshot: Snapshot, name: str) -> Iterator[str]:
    """Say what is wrong with a weight, and which experts it belongs to."""
    tensor = snapshot.tensors[name].tensor
    if one := _ONE_EXPERT.fullmatch(name):
        for line in weight_faults(snapshot, name):
            yield f"{one[2]} of expert {one[1]}{line.removeprefix(name)}"
    elif not name.startswith(_EXPERTS) and name != routing.BIAS:
        yield from weight_faults(snapshot, name)
    elif tensor.dtype in FLOATS:  # it has an entry for each expert
        is_source = _is_unread(snapshot, name)
        # A bias of -Inf switches its expert off.
        tests = {"is non-finite": non_finite(tensor, allow_mask=name == routing.BIAS)}
        if is_source or name in snapshot.scalars.get("divisors", []):
            tests["is zero" if is_source else "divides, and is zero"] = magnitudes(tensor) == 0
        for what, wrong in tests.items():
            if wrong.any() and (whose := _owners(snapshot, name, wrong, is_source)):
                yield f"{name.removeprefix(_EXPERTS)} {what} for {whose}."


def _is_unread(snapshot: Snapshot, name: str) -> bool:
    return _ONE_EXPERT.sub(r"experts.\2", name) in snapshot.scalars.get("unread", [])


def _owners(snapshot: Snapshot, name: str, wrong: torch.Tensor, is_source: bool) -> str | None:
    """Name the experts with a wrong entry, unless the bad rows used none of them."""
    entries = set(wrong.reshape(len(wrong), -1).any(1).nonzero()[:, 0].tolist())
    if name == routing.BIAS:  # it takes part in every row's choice
        return numbered("expert", entries)
    try:
        places = routing.local_places(snapshot)
    except UnavailableError:
        return "an expert of this rank"
    if len(wrong) == snapshot.scalars["local_experts"]:
        entries = {expert for expert, place in places.items() if place in entries}
    elif len(wrong) != snapshot.scalars.get("experts"):
        return "all experts"
    if is_source:  # one expert's activation scale can become every expert's
        return numbered("expert", entries)
    try:
        used = set().union(*routing.experts_of_bad_rows(snapshot).values())
    except UnavailableError:
        return numbered("expert", entries)
    # Some kernels read one expert's activation scale for all of them.
    if name in snapshot.scalars.get("common_scales", []) or entries & used:
        return numbered("expert", entries & used or entries)
    return None


def _from_other_ranks(snapshot: Snapshot) -> Finding | None:
    """Decide for a bad routed output that other ranks' experts had a part in."""
    # These are this rank's own work, and a row whose routing is bad reaches no expert's probe.
    own = [name for name in _OWN_WORK if name in snapshot.tensors]
    is_own = describe_all(snapshot, own, snapshot.bad_row_numbers)
    if is_own or not snapshot.scalars.get("combines_ranks"):
        return None
    if not snapshot.scalars.get("experts_watched"):
        return Finding(Cause.UNKNOWN, ["No rank's experts are watched before the combine."])
    line = "This rank's experts gave finite values, so another rank's or the combine did not."
    return Finding(Cause.BAD_INPUT, [line], from_other_rank=True)


DIAGNOSES = {
    MOE: Diagnosis(
        context=_experts_used,
        bad_weights=_bad_weights,
        stored_state=_from_other_ranks,
        inner_faults=_broken_routing,
        skipped_good_rows=_skipped_good_rows,
    )
}
