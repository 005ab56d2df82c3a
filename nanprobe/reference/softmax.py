"""Attention for one request, in pieces, so that memory does not grow with its length."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nanprobe.reference.base import Stages, UnavailableError, require_room

KEYS = 2048  # at a time
_SCORES = 1 << 21  # at a time


class Keys(NamedTuple):
    """Some of a request's tokens, in order. Keys and values are [tokens, key heads, width]."""

    positions: Tensor
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Scoring:
    scale: float
    causal: bool = True
    window: int | None = None  # how many keys a query sees, its own included
    soft_cap: float | None = None
    sinks: Tensor | None = None  # for each head, the score of a key that has no value
    slopes: Tensor | None = None  # ALiBi's, for each head

    def hides(self, distance: Tensor) -> Tensor:
        """`distance` is a query's position less a key's."""
        hidden = (distance < 0) & self.causal
        return hidden | (distance.abs() >= self.window) if self.window else hidden


def attend(
    queries: Tensor, positions: Tensor, pieces: Iterable[Keys], width: int, scoring: Scoring
) -> Stages:
    """`queries` is [rows, heads, width]. A row that sees no key gives zeros."""
    rows, heads, _ = queries.shape
    require_room(rows, heads, width)
    require_room(heads, KEYS)
    peak, total = queries.new_full((rows, heads), -torch.inf), queries.new_zeros(rows, heads)
    if scoring.sinks is not None:
        peak[:], total[:] = scoring.sinks, 1
    output, is_blind = queries.new_zeros(rows, heads, width), torch.ones(rows, 1, dtype=torch.bool)
    for piece in pieces:
        block = max(1, _SCORES // max(1, heads * len(piece.keys)))
        for start in range(0, rows, block):
            own = slice(start, start + block)
            distance = positions[own, None] - piece.positions
            if (hidden := scoring.hides(distance)).all():
                continue
            is_blind[own] &= hidden.all(1, keepdim=True)
            scores = _scores(queries[own], piece.keys, distance, scoring)
            if hidden.any():
                scores.masked_fill_(hidden[:, None], -torch.inf)
            new_peak = torch.maximum(peak[own], _by_row(scores.amax(3)))
            shift = new_peak.masked_fill(new_peak.isneginf(), 0)
            decay = (peak[own] - shift).exp()
            weights = scores.sub_(_by_key_head(shift, len(scores))[..., None]).exp_()
            peak[own], total[own] = new_peak, total[own] * decay + _by_row(weights.sum(3))
            output[own] = output[own] * decay[..., None] + _mix(weights, piece.values, hidden)
    return {
        "scores": (peak * 0).masked_fill(is_blind, 0),
        "lse": (peak + total.log()).masked_fill(is_blind, 0),
        "output": (output / total[..., None]).masked_fill_(is_blind[..., None], 0),
    }


def joined(parts: list[Stages], rows: Tensor) -> Stages:
    """The requests' stages as one."""
    if not parts or sum(len(part["output"]) for part in parts) != len(rows):
        raise UnavailableError("the query offsets do not give each row one request")
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _scores(queries: Tensor, keys: Tensor, distance: Tensor, scoring: Scoring) -> Tensor:
    """As [key heads, rows, query heads for each, keys]."""
    grouped = _by_key_head(queries, keys.shape[1])
    scores = (grouped.flatten(1, 2) @ keys.permute(1, 2, 0)).view(*grouped.shape[:3], -1)
    scores *= scoring.scale
    if scoring.soft_cap:
        scores.div_(scoring.soft_cap).tanh_().mul_(scoring.soft_cap)
    if scoring.slopes is not None:
        scores -= scoring.slopes.view(len(scores), 1, -1, 1) * distance[:, None]
    return scores


def _mix(weights: Tensor, values: Tensor, hidden: Tensor) -> Tensor:
    def product(left: Tensor, right: Tensor) -> Tensor:
        return _by_row((left.flatten(1, 2) @ right.transpose(0, 1)).unflatten(1, left.shape[1:3]))

    mixed = product(weights, values)
    if hidden.any() and mixed.isnan().any():
        # A weight of zero does not cancel a NaN, and a row must not see a value that is hidden.
        is_bad, seen = ~values.isfinite(), (~hidden)[:, None].expand_as(weights)
        spoiled = product(seen.to(values.dtype), is_bad.to(values.dtype)) > 0
        return mixed.where(spoiled, product(weights, values.masked_fill(is_bad, 0)))
    return mixed


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    return torch.unflatten(tensor, 1, (key_heads, -1)).transpose(0, 1)


def _by_row(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(1, 2)
