"""The sampler's stages in vLLM's order, on one row of logits."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from nanprobe.reference.sampler_parameters import Parameters


class History(NamedTuple):
    """Stands in for the request's earlier tokens, which no snapshot holds."""

    penalized: bool = False  # every token has occurred once
    mid_word: bool = False  # every bad word lacks only its last token


def has_garbage(logits: torch.Tensor) -> bool:
    return bool((logits.isnan() | logits.isposinf()).any())


def is_sound(logits: torch.Tensor) -> bool:
    """-Inf is a mask, and fine while one candidate survives."""
    return bool(logits.isfinite().any()) and not has_garbage(logits)


def process(
    logits: torch.Tensor, given: Parameters, position: int, history: History
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each stage before top-k that this request uses, with the row after it."""
    if given.allowed_token_ids:
        logits = logits.where(_among(logits, given.allowed_token_ids), -torch.inf)
        yield "allowed_token_ids", logits
    if given.biased_token_ids:
        biases = _rounded(logits, [float(bias) for bias in given.biases])
        logits = logits.index_add(0, torch.tensor(given.biased_token_ids), biases)
        yield "logit_bias", logits
    if given.min_tokens and position + 1 < given.prompt_len + given.min_tokens:
        unstoppable = logits.masked_fill(_among(logits, given.stop_token_ids), -torch.inf)
        # vLLM lets a reply stop early when its grammar allows nothing else.
        if unstoppable.isfinite().any() or not given.grammar:
            logits = unstoppable
        yield "min_tokens", logits
    if given.has_penalties:
        logits = _penalize(logits, given) if history.penalized else logits
        yield "penalties", logits
    if given.bad_words:
        banned = [word[-1] for word in given.bad_words if len(word) == 1 or history.mid_word]
        logits = logits.masked_fill(_among(logits, banned), -torch.inf)
        yield "bad_words", logits
    if given.temperature not in (0, 1):
        logits = logits / _rounded(logits, given.temperature)
        yield "temperature", logits
    if given.min_p:
        floor = logits.max() + _rounded(logits, given.min_p).log()
        yield "min_p", logits.masked_fill(logits < floor, -torch.inf)


def keep_top(logits: torch.Tensor, given: Parameters) -> torch.Tensor:
    """Top-k, then top-p. Neither can take away the best candidate."""
    ranked, order = logits.sort(descending=True)
    if 0 < given.top_k < len(ranked):
        ranked[given.top_k :] = -torch.inf
    if given.top_p < 1:
        mass_so_far = ranked.softmax(0).cumsum(0)
        ranked[1:].masked_fill_(mass_so_far[:-1] >= given.top_p, -torch.inf)
    return logits.scatter(0, order, ranked)


def _penalize(logits: torch.Tensor, given: Parameters) -> torch.Tensor:
    penalty = _rounded(logits, given.repetition_penalty)
    scaled = logits * torch.where(logits > 0, 1 / penalty, penalty)
    return scaled - given.frequency_penalty - given.presence_penalty


def _among(logits: torch.Tensor, token_ids: list[int]) -> torch.Tensor:
    return torch.isin(torch.arange(len(logits)), torch.tensor(token_ids, dtype=torch.int64))


def _rounded(logits: torch.Tensor, value: float | list[float]) -> torch.Tensor:
    """A parameter may itself become 0 or Inf in the working dtype."""
    return torch.tensor(value, dtype=torch.float64).to(logits.dtype)
