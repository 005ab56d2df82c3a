"""MLA prefill: attention over expanded keys and values, for requests of unequal length."""

import itertools
import math
from collections.abc import Iterator

import torch

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import Stages, UnavailableError, operand, rows_of, scalar
from nanprobe.reference.softmax import KEYS, Keys, Scoring, attend, joined


def attention(snapshot: Snapshot, rows: torch.Tensor, dtype: torch.dtype) -> Stages:
    """New tokens attend causally; a context chunk is not masked."""
    scoring = Scoring(float(scalar(snapshot, "softmax_scale")), bool(scalar(snapshot, "causal")))
    parts = []
    for own, query_stop, key_rows in requests(snapshot, rows):
        keys, values = (_keys(snapshot, name, key_rows) for name in ("k", "v"))
        # The causal mask is aligned so that a request's last query sees its last key.
        positions = len(key_rows) - (query_stop - own)
        pieces = (
            Keys(torch.arange(start, start + len(key)), key.to(dtype), value.to(dtype))
            for start, key, value in zip(
                itertools.count(0, KEYS), keys.split(KEYS), values.split(KEYS), strict=False
            )
        )
        queries = rows_of(snapshot, "q", own, dtype)
        parts.append(attend(queries, positions, pieces, values.shape[-1], scoring))
    stages = joined(parts, rows)
    return stages | {"lse": stages["lse"] / math.log(snapshot.scalars.get("lse_base", math.e))}


def requests(snapshot: Snapshot, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, int, range]]:
    """For each request that owns some of `rows`: those, where its queries end, and its keys."""
    queries = itertools.pairwise(operand(snapshot, "cu_seqlens_q").tensor.tolist())
    keys = itertools.pairwise(operand(snapshot, "cu_seqlens_k").tensor.tolist())
    for (start, stop), key_bounds in zip(queries, keys, strict=False):
        if len(own := rows[(rows >= start) & (rows < stop)]):
            yield own, stop, range(*key_bounds)


def _keys(snapshot: Snapshot, name: str, rows: range) -> torch.Tensor:
    saved = operand(snapshot, name)
    start, stop = rows.start - saved.first_row, rows.stop - saved.first_row
    if not 0 <= start <= stop <= len(saved.tensor):
        raise UnavailableError(f"cu_seqlens_k points outside the rows of {name} that were kept")
    return saved.tensor[start:stop]
