"""FlashInfer's fused samplers, which filter and draw in one kernel and change no logit."""

import torch
from torch import Tensor

from rig.leaves.injection import Call


def top_k(call: Call, probs: Tensor, top_k: Tensor) -> Tensor:
    return _draw(_keep_top_k(probs, top_k))


def top_p(call: Call, probs: Tensor, top_p: Tensor) -> Tensor:
    return _draw(_keep_top_p(probs, top_p))


def top_k_top_p(call: Call, logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    return _draw(_keep_top_p(_keep_top_k(logits.float().softmax(dim=-1), top_k), top_p))


def _keep_top_k(probs: Tensor, k: Tensor) -> Tensor:
    ranked = probs.sort(descending=True).values
    least = ranked.gather(1, k.long().clamp(1, probs.shape[1]).unsqueeze(1) - 1)
    return probs.masked_fill(probs < least, 0)


def _keep_top_p(weights: Tensor, p: Tensor) -> Tensor:
    running = weights.sort(descending=True).values.cumsum(dim=-1)
    return _keep_top_k(weights, (running < p.unsqueeze(1) * running[:, -1:]).sum(dim=-1) + 1)


def _draw(weights: Tensor) -> Tensor:
    """A row of NaN gives token 0."""
    race = weights.nan_to_num(0) / torch.empty_like(weights).exponential_()
    return race.argmax(dim=-1).int()
