"""Joins two partial attention results by their log-sum-exps."""

import torch

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import Stages, UnavailableError, rows_of

_PREFIX = {"prefix_output", "prefix_lse"}


def merge(snapshot: Snapshot, rows: torch.Tensor, dtype: torch.dtype) -> Stages:
    if any(map(snapshot.is_overwritten, snapshot.tensors.keys() & _PREFIX)):
        raise UnavailableError("the merge ran in place, and overwrote its prefix")
    sides = ("prefix", "suffix")
    sums = torch.stack([rows_of(snapshot, f"{side}_lse", rows, dtype) for side in sides])
    parts = torch.stack([rows_of(snapshot, f"{side}_output", rows, dtype) for side in sides])
    empty = sums.isinf()[..., None]  # backends write either sign for "no keys"
    masked = sums[..., None].masked_fill(empty, -torch.inf)
    stages = {"output": (masked.softmax(0) * parts).masked_fill(empty, 0).sum(0)}
    return {"lse": masked.logsumexp(0).masked_fill(empty.all(0), 0).squeeze(-1)} | stages
