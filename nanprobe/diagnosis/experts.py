"""Says which experts an MoE's bad rows used, and what became of their routing weights."""

import torch

from nanprobe.diagnosis.damage import describe, numbered
from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference import routing
from nanprobe.reference.base import UnavailableError

_NAMED_ROWS = 4


def involved(snapshot: Snapshot) -> list[str]:
    if snapshot.operation != "moe":
        return []
    try:
        by_row, here = routing.experts_of_bad_rows(snapshot), routing.local_places(snapshot)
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


def broken_routing(snapshot: Snapshot) -> list[str]:
    """How the bad rows' routing failed, if it did. The operands are known to be finite."""
    if snapshot.operation != "moe":
        return []
    bad = torch.tensor(snapshot.bad_rows, dtype=torch.int64)
    names = [name for name in ("router_logits", "topk_weights") if name in snapshot.tensors]
    found = (describe(snapshot, name, bad) for name in names)
    lines = [f"Before any expert ran, {sentence}" for sentence in found if sentence]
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
    score, bias = float(chosen.scores[vanished].max()), float(chosen.bias[vanished].abs().min())
    if score == 0:
        return [f"{opening}: every chosen score is 0 in float32, so normalising them is 0/0."]
    return [
        f"{opening}: the chosen scores are at most {score:.2g}, which float32 loses beside a bias "
        f"of {bias:.4g}. A kernel that adds the bias, subtracts it again and normalises gets 0/0."
    ]


def _all_of(experts: list[int]) -> str:
    return f"expert{'s' * (len(experts) > 1)} {', '.join(map(str, experts))}"
