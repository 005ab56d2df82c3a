"""Reads the batch's shape from a forward's arguments."""

import itertools
from typing import Any

import numpy as np
import torch

from nanprobe.tracer.step import StepBatch


def describe_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepBatch:
    """Describe a call as a batch. The first tensor's axis 0 counts requests, and axis 1 tokens."""
    named = (kwargs.get(name) for name in ("input_ids", "inputs_embeds", "decoder_input_ids"))
    candidates = itertools.chain(named, args, kwargs.values())
    tensors = (each for each in candidates if isinstance(each, torch.Tensor) and not each.is_nested)
    first = next(tensors, None)
    count, length = 1, 1
    if first is not None and first.dim() > 1:
        has_tokens = first.dim() == (3 if first.is_floating_point() else 2)
        count, length = first.shape[0], first.shape[1] if has_tokens else 1
    caches = (each for each in kwargs.values() if hasattr(each, "get_seq_length"))
    cached = next((int(cache.get_seq_length()) for cache in caches), 0)
    return StepBatch(
        request_ids=[str(place) for place in range(count)],
        query_lens=np.full(count, length),
        kv_lens=np.full(count, cached + length),
        prefilling=np.full(count, length > 1 or not cached),
        padded_tokens=count * length,
        row_starts=None,
    )
