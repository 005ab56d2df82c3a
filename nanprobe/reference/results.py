"""Lays a reference's stages beside what the kernel wrote."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics import cache_rows
from nanprobe.reference import linear
from nanprobe.reference.base import Stages, UnavailableError, take, working_dtype

_RESULTS = ("output", "shared_output", "lse")


class Pair(NamedTuple):
    """One result, in float64. Both sides are 0 wherever either is not finite."""

    name: str
    expected: Tensor
    recorded: Tensor
    has_values: Tensor  # for each row, whether anything is left to compare


def are_finite(stages: Stages) -> bool:
    """Whether all that the call returns is finite. A quantiser may have erased an Inf before."""
    return all(stages[name].isfinite().all() for name in _RESULTS if name in stages)


def first_bad(stages: Stages) -> str | None:
    return next((name for name, values in stages.items() if not values.isfinite().all()), None)


def first_beyond_range(snapshot: Snapshot, stages: Stages) -> tuple[str, float] | None:
    """The first finite stage that the kernel's dtype cannot hold, and its peak."""
    limit = torch.finfo(working_dtype(snapshot)).max
    for name, values in stages.items():
        is_held_in_float32 = name == "lse"
        if values.numel() and not is_held_in_float32:
            peak = float(values.abs().max())
            if limit < peak < torch.inf:
                return name, peak
    return None


def pairs(snapshot: Snapshot, stages: Stages, rows: Tensor) -> Iterator[Pair]:
    for name in _RESULTS:
        if name not in stages or name not in snapshot.tensors:
            continue
        expected, stored = stages[name].double(), take(snapshot.tensors[name], rows)
        if snapshot.operation == "logits":
            stored = stored[..., linear.head_columns(snapshot)]
        cache_dtype = snapshot.scalars.get("kv_cache_dtype")
        if (recorded := cache_rows.values(stored, cache_dtype, torch.float64)) is None:
            raise UnavailableError(f"the layout of the cache format {cache_dtype} is not known")
        recorded = recorded[..., : expected.shape[-1]]  # a kernel may pad its last axis
        if recorded.shape != expected.shape:
            raise UnavailableError(f"the recorded {name} does not fit the operands")
        both = expected.isfinite() & recorded.isfinite()
        if snapshot.operation == "sampler":
            both &= expected != 0  # masked. Rounding decides which side of top-p a token falls on
        has_values = both.reshape(len(rows), -1).any(1)
        yield Pair(name, expected.where(both, 0), recorded.where(both, 0), has_values)
