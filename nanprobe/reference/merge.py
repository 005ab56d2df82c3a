"""Joins two partial attention results by their log-sum-exps."""

import torch

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import Stages, UnavailableError, operand, rows_of


def merge(snapshot: Snapshot, rows: torch.Tensor, dtype: torch.dtype) -> Stages:
    if operand(snapshot, "prefix_output").aliases(operand(snapshot, "output")):
        raise UnavailableError("the merge ran in place, and overwrote its prefix")
    sides = ("prefix", "suffix")
    sums = torch.stack([rows_of(snapshot, f"{side}_lse", rows, dtype) for side in sides])
    parts = torch.stack([rows_of(snapshot, f"{side}_output", rows, dtype) for side in sides])
    empty = sums.isinf()[..., None]  # backends write either sign for "no keys"
    weights = sums[..., None].masked_fill(empty, -torch.inf).softmax(0)
    return {"output": (weights * parts).masked_fill(empty, 0).sum(0)}
