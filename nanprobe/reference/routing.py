"""Which experts an MoE's rows went to, and with what weights."""

from dataclasses import dataclass

import torch

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import UnavailableError, operand, rows_of, scalar, take

BIAS = "gate.e_score_correction_bias"
EXPERT_MAP = "expert_map"
EXAMINED_ROWS = 64  # the worker routes no more bad rows than this

_MOST_EXPERTS = 1 << 16
_TIE = 1e-6  # a kernel's sigmoid may order two scores this close either way
_MISFITS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError)


@dataclass(frozen=True)
class Routing:
    """Each tensor is [rows, choices]."""

    ids: torch.Tensor
    scores: torch.Tensor  # before they are normalised and scaled
    bias: torch.Tensor
    weights: torch.Tensor


def route(snapshot: Snapshot, rows: torch.Tensor) -> Routing:
    """Route in float32, from the logits. The bias steers the choice and is not in the weights."""
    try:
        scores, bias, ranking = _rank(snapshot, rows)
        ids = ranking.topk(scalar(snapshot, "top_k")).indices
        chosen = weights = scores.gather(1, ids)
        if scalar(snapshot, "renormalize"):
            weights = chosen / chosen.sum(1, keepdim=True)
        return Routing(ids, chosen, bias[ids], weights * scalar(snapshot, "routed_scaling_factor"))
    except _MISFITS as error:
        raise UnavailableError(f"the routing operands do not fit together ({error})") from error


def experts_of_bad_rows(snapshot: Snapshot) -> dict[int, list[int]]:
    return experts_of(snapshot, snapshot.bad_rows)


def experts_of(snapshot: Snapshot, wanted: list[int]) -> dict[int, list[int]]:
    """For the first of these rows that were kept, the experts' numbers in the whole layer.

    They are those that the kernel was given, if it was given any. Otherwise they come from the
    logits, and an expert that ties for the last place is counted in.
    """
    given = "topk_ids" in snapshot.tensors
    source = operand(snapshot, "topk_ids" if given else "router_logits")
    rows = source.held(torch.tensor(wanted, dtype=torch.int64))[:EXAMINED_ROWS]
    if not given and snapshot.scalars.get("rebalanced"):
        raise UnavailableError("experts are rebalanced, so the logits do not say where they lie")
    try:
        ids = take(source, rows) if given else _with_ties(snapshot, rows)
        pairs = zip(rows.tolist(), ids.tolist(), strict=True)
        return {row: sorted({each for each in chosen if each >= 0}) for row, chosen in pairs}
    except _MISFITS as error:
        raise UnavailableError(f"the routing operands do not fit together ({error})") from error


def local_places(snapshot: Snapshot) -> dict[int, int]:
    """For each expert that this rank holds, its index in the rank's tensors."""
    count = scalar(snapshot, "local_experts")
    if type(count) is not int or count > _MOST_EXPERTS:
        raise UnavailableError("the number of experts is not plausible")
    if EXPERT_MAP not in snapshot.tensors and not snapshot.scalars.get("expert_parallel"):
        return {expert: expert for expert in range(count)}
    places = operand(snapshot, EXPERT_MAP).tensor.flatten().tolist()
    return {expert: place for expert, place in enumerate(places) if 0 <= place < count}


def _with_ties(snapshot: Snapshot, rows: torch.Tensor) -> torch.Tensor:
    ranking, top_k = _rank(snapshot, rows)[2], scalar(snapshot, "top_k")
    best = ranking.topk(min(2 * top_k, ranking.shape[1]))
    last = best.values[:, top_k - 1, None]
    # Written so that a row of NaN chooses nothing: no one can say where a kernel sends it.
    is_chosen = best.values >= last - _TIE * last.abs()
    return best.indices.masked_fill(~is_chosen, -1)


def _rank(snapshot: Snapshot, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Every expert's score, its bias, and the value by which it is chosen."""
    logits = rows_of(snapshot, "router_logits", rows, torch.float32)
    scoring = scalar(snapshot, "scoring")
    if scoring not in ("sigmoid", "softmax"):
        raise UnavailableError(f"there is no reference for the scoring {scoring}")
    scores = logits.sigmoid() if scoring == "sigmoid" else logits.softmax(1)
    has_bias = scalar(snapshot, "has_bias")
    bias = operand(snapshot, BIAS).tensor.float() if has_bias else torch.zeros(scores.shape[1])
    ranking = scores + bias
    if (count := scalar(snapshot, "groups")) > 1:
        groups = ranking.unflatten(1, (count, -1))
        merit = groups.topk(2 if has_bias else 1).values.sum(2)
        winners = merit.topk(scalar(snapshot, "top_groups")).indices
        lost = torch.ones_like(merit, dtype=torch.bool).scatter(1, winners, False)
        ranking = groups.masked_fill(lost.unsqueeze(2), -torch.inf).flatten(1)
    return scores, bias, ranking
