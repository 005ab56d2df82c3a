"""Which experts an MoE's rows went to, and with what weights."""

from dataclasses import dataclass

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.reference import fitting

BIAS = "gate.e_score_correction_bias"
EXPERT_MAP = "expert_map"
EXAMINED_ROWS = 64  # the worker routes no more bad rows than this

_MOST_EXPERTS = 1 << 16
_TIE = 1e-6  # a kernel's sigmoid may order two scores this close either way
_NEAR_TIE = 2**-8  # of a score: what a fast sigmoid, or scores in bfloat16, may be off by


@dataclass(frozen=True)
class Routing:
    """The experts that each row chose, and their weights, both as [rows, choices]."""

    ids: torch.Tensor
    scores: torch.Tensor  # before they are normalised and scaled
    bias: torch.Tensor
    weights: torch.Tensor


def route(snapshot: Snapshot, rows: torch.Tensor) -> Routing:
    """Route in float32, from the logits. The bias steers the choice and is not in the weights."""
    with fitting("routing operands"):
        scores, bias, ranking = _rank(snapshot, rows)
        ids = ranking.topk(snapshot.scalar("top_k")).indices
        chosen = scores.gather(1, ids)
        return Routing(ids, chosen, bias[ids], _weights(snapshot, chosen))


def choices(snapshot: Snapshot, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Give the experts and weights that the kernel got, or else route from the logits.

    The id -1 is no expert. Logits that are not finite choose none, with a weight of NaN.
    """
    if "topk_ids" not in snapshot.tensors:
        _require_fixed_places(snapshot)
        chosen = route(snapshot, rows)
        is_lost = (chosen.scores + chosen.bias).isnan().any(1, keepdim=True)
        return chosen.ids.masked_fill(is_lost, -1), chosen.weights.masked_fill(is_lost, torch.nan)
    ids = snapshot.rows_of("topk_ids", rows, torch.int64)
    weights = snapshot.rows_of("topk_weights", rows, torch.float32).masked_fill(ids < 0, 0)
    # The router's kernel is part of the site, so its NaN is not taken as given.
    if (is_bad := ~weights.isfinite().all(1)).any():
        _require_fixed_places(snapshot)
        scores = _rank(snapshot, rows[is_bad])[0].gather(1, ids[is_bad].clamp(min=0))
        weights[is_bad] = _weights(snapshot, scores)
    return ids, weights


def near_ties(snapshot: Snapshot, rows: torch.Tensor) -> torch.Tensor:
    """Flag the rows for which a sound kernel with its own routing might choose other experts."""
    if "topk_ids" in snapshot.tensors:
        return torch.zeros(len(rows), dtype=torch.bool)
    scores, bias, ranking = _rank(snapshot, rows)
    slack = _NEAR_TIE * scores.amax(1) + _TIE * bias.nan_to_num(0, 0, 0).abs().max()
    is_near = _lead(ranking, snapshot.scalar("top_k")) <= slack
    if snapshot.scalar("groups") > 1:
        merit = _merit(snapshot, scores + bias)
        is_near |= _lead(merit, snapshot.scalar("top_groups")) <= 2 * slack
    return is_near


def experts_of_bad_rows(snapshot: Snapshot) -> dict[int, list[int]]:
    return experts_of(snapshot, snapshot.bad_rows)


def experts_of(snapshot: Snapshot, wanted: list[int]) -> dict[int, list[int]]:
    """Find the experts of the first few kept rows, numbered as in the whole layer.

    They are those that the kernel was given, if it was given any. Otherwise they come from the
    logits, and an expert that ties for the last place is counted in.
    """
    given = "topk_ids" in snapshot.tensors
    source = snapshot.operand("topk_ids" if given else "router_logits")
    rows = source.held(torch.tensor(wanted, dtype=torch.int64))[:EXAMINED_ROWS]
    if not given:
        _require_fixed_places(snapshot)
    with fitting("routing operands"):
        ids = source.take(rows) if given else _with_ties(snapshot, rows)
        pairs = zip(rows.tolist(), ids.tolist(), strict=True)
        return {row: sorted({each for each in chosen if each >= 0}) for row, chosen in pairs}


def local_places(snapshot: Snapshot) -> dict[int, int]:
    """Map each expert that this rank holds to its index in the rank's tensors."""
    count = snapshot.scalar("local_experts")
    if type(count) is not int or count > _MOST_EXPERTS:
        raise UnavailableError("the number of experts is not plausible")
    if EXPERT_MAP not in snapshot.tensors and not snapshot.scalars.get("expert_parallel"):
        return {expert: expert for expert in range(count)}
    places = snapshot.operand(EXPERT_MAP).tensor.flatten().tolist()
    return {expert: place for expert, place in enumerate(places) if 0 <= place < count}


def _require_fixed_places(snapshot: Snapshot) -> None:
    if snapshot.scalars.get("rebalanced"):
        raise UnavailableError("experts are rebalanced, so the logits do not say where they lie")


def _weights(snapshot: Snapshot, scores: torch.Tensor) -> torch.Tensor:
    if snapshot.scalar("renormalize"):
        scores = scores / scores.sum(1, keepdim=True)
    return scores * float(snapshot.scalar("routed_scaling_factor"))


def _lead(values: torch.Tensor, count: int) -> torch.Tensor:
    """Measure how far the last of the best `count` values lies above the next."""
    best = torch.nn.functional.pad(values, (0, 1), value=-torch.inf).topk(count + 1).values
    return best[:, -2] - best[:, -1]


def _merit(snapshot: Snapshot, ranking: torch.Tensor) -> torch.Tensor:
    groups = torch.unflatten(ranking, 1, (snapshot.scalar("groups"), -1))
    return groups.topk(2 if snapshot.scalar("has_bias") else 1).values.sum(2)


def _with_ties(snapshot: Snapshot, rows: torch.Tensor) -> torch.Tensor:
    ranking, top_k = _rank(snapshot, rows)[2], snapshot.scalar("top_k")
    best = ranking.topk(min(2 * top_k, ranking.shape[1]))
    last = best.values[:, top_k - 1, None]
    # Written so that a row of NaN chooses nothing: no one can say where a kernel sends it.
    is_chosen = best.values >= last - _TIE * last.abs()
    return best.indices.masked_fill(~is_chosen, -1)


def _rank(snapshot: Snapshot, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Compute every expert's score, its bias, and the value by which it is chosen."""
    logits = snapshot.rows_of("router_logits", rows, torch.float32)
    scoring = snapshot.scalar("scoring")
    if scoring not in ("sigmoid", "softmax"):
        raise UnavailableError(f"there is no reference for the scoring {scoring}")
    scores = logits.sigmoid() if scoring == "sigmoid" else logits.softmax(1)
    has_bias = snapshot.scalar("has_bias")
    bias = snapshot.operand(BIAS).tensor.float() if has_bias else torch.zeros(scores.shape[1])
    if snapshot.scalars.get("bias_dtype") == "bfloat16":  # some kernels cast it in each call
        bias = bias.bfloat16().float()
    ranking = scores + bias
    if (count := snapshot.scalar("groups")) > 1:
        groups, merit = ranking.unflatten(1, (count, -1)), _merit(snapshot, ranking)
        winners = merit.topk(snapshot.scalar("top_groups")).indices
        lost = torch.ones_like(merit, dtype=torch.bool).scatter(1, winners, False)
        ranking = groups.masked_fill(lost.unsqueeze(2), -torch.inf).flatten(1)
    return scores, bias, ranking
