"""The fused kernel that chooses each token's experts, first by group and then one by one."""

import torch
from torch import Tensor

from rig.leaves.injection import Call

_SIGMOID = 1


def grouped_top_k(
    call: Call,
    scores: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int,
    is_padding: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns weights and ids. The bias steers the choice, and stays out of the weights."""
    scores = scores.float().sigmoid() if scoring_func == _SIGMOID else scores.float()
    groups = (scores + bias).unflatten(1, (n_group, -1))
    best = groups.topk(2).values.sum(dim=-1).topk(topk_group).indices
    is_dropped = torch.ones(groups.shape[:2], dtype=torch.bool).scatter(1, best, False)
    ids = groups.masked_fill(is_dropped.unsqueeze(2), -torch.inf).flatten(1).topk(topk).indices
    weights = scores.gather(1, ids)
    if renormalize:
        weights /= weights.sum(dim=-1, keepdim=True)
    weights *= routed_scaling_factor
    if is_padding is not None:
        weights[is_padding], ids[is_padding] = 0, -1
    return weights, ids.int()
