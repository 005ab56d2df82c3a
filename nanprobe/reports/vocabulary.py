"""Hides the token ids in a sampler's snapshot, and leaves it fit to replay.

The parameters list ids, and the logits give them away too: the columns that a mask spares are the
allowed tokens. But no stage cares how the tokens are numbered. So they are numbered anew, at
random, and the key is thrown away.
"""

import random
from dataclasses import fields, replace
from typing import Any

import torch

from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.reference.sampler_parameters import Parameters

SHUFFLED = "Its vocabulary is shuffled, so its token ids are not the model's."
_LOGITS = ("output", "input", "unfiltered")
_WITHOUT_IDS = ("logprobs", "drawn_logit", "slots", "positions", "ranks")
_NOT_IDS = ("biases",)
_PARAMETERS = {each.name for each in fields(Parameters)}
_MAX_VOCABULARY = 1 << 22


def shuffle_vocabulary(snapshot: Snapshot) -> Snapshot:
    """Works in place, which keeps strides and aliasing. What it does not know, it leaves out."""
    logits = {name: snapshot.tensors[name].tensor for name in _LOGITS if name in snapshot.tensors}
    logits = {name: tensor for name, tensor in logits.items() if _can_shuffle(tensor)}
    width = next((tensor.shape[1] for tensor in logits.values()), 0)
    logits = {name: tensor for name, tensor in logits.items() if tensor.shape[1] == width}
    new_ids = _one_cycle(width)
    columns = torch.tensor(new_ids, dtype=torch.int64).argsort()
    # All are read before any is written, since two may share their memory.
    moved = {name: as_integers(tensor)[:, columns] for name, tensor in logits.items()}
    for name, values in moved.items():
        as_integers(logits[name]).copy_(values)
    tensors = {n: s for n, s in snapshot.tensors.items() if n in logits or n in _WITHOUT_IDS}
    sampled = snapshot.tensors.get("sampled")
    if sampled and sampled.tensor.dtype not in FLOATS and sampled.tensor.numel() <= width:
        ids = torch.tensor(_renumber(sampled.tensor.long().tolist(), new_ids), dtype=torch.int64)
        tensors["sampled"] = replace(sampled, tensor=ids.to(sampled.tensor.dtype))
    scalars = {k: v for k, v in snapshot.scalars.items() if not isinstance(v, list | dict)}
    if isinstance(by_slot := snapshot.scalars.get("parameters"), dict):
        scalars["parameters"] = {
            slot: _parameters(given, new_ids)
            for slot, given in by_slot.items()
            if isinstance(given, dict)
        }
    omitted = [*snapshot.omitted, *(name for name in snapshot.tensors if name not in tensors)]
    return replace(snapshot, tensors=tensors, scalars=scalars, omitted=omitted)


def _can_shuffle(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[1] <= _MAX_VOCABULARY and 0 not in tensor.stride()


def _one_cycle(count: int) -> list[int]:
    """A random order in which nothing keeps its place."""
    order = list(range(count))
    random.SystemRandom().shuffle(order)
    following = dict(zip(order, order[1:] + order[:1], strict=True))
    return [following[old] for old in range(count)]


def _parameters(given: dict[str, Any], new_ids: list[int]) -> dict[str, Any]:
    return {
        name: _renumber(value, new_ids) if type(value) is list and name not in _NOT_IDS else value
        for name, value in given.items()
        if name in _PARAMETERS
    }


def _renumber(ids: Any, new_ids: list[int]) -> Any:
    """An id outside the vocabulary stays outside it."""
    if isinstance(ids, list):
        return [_renumber(each, new_ids) for each in ids]
    return new_ids[ids] if type(ids) is int and 0 <= ids < len(new_ids) else -1
