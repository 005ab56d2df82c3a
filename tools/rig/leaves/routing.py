"""The fused kernels that choose each token's experts."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Choice:
    """The arguments that the routers without groups share, under the operators' names."""

    topk_weights: Tensor
    topk_indices: Tensor
    token_expert_indices: Tensor
    renormalize: bool
    bias: Tensor | None
    is_padding: Tensor | None

    def make(self, scores: Tensor, scale: float = 1.0) -> None:
        rows, top_k = self.topk_indices.shape
        ids = (scores if self.bias is None else scores + self.bias).topk(top_k).indices
        weights = scores.gather(1, ids)
        if self.renormalize:
            weights /= weights.sum(dim=-1, keepdim=True)
        if self.is_padding is not None:
            weights[self.is_padding], ids[self.is_padding] = 0, -1
        self.topk_weights.copy_(weights * scale)
        self.topk_indices.copy_(ids)
        self.token_expert_indices.copy_(torch.arange(rows * top_k).view(top_k, rows).T)


def softmax_top_k(call: Call, choice: Choice, gating_output: Tensor) -> None:
    choice.make(gating_output.float().softmax(dim=-1))


def sigmoid_top_k(
    call: Call, choice: Choice, gating_output: Tensor, routed_scaling_factor: float
) -> None:
    choice.make(gating_output.float().sigmoid(), routed_scaling_factor)
