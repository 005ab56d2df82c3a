"""Finds this rank's rows when vLLM shares a sparse prefill among the tensor ranks by token."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from nanprobe.device import layout
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Saved, Snapshot
from nanprobe.tracer.step import StepBatch

if TYPE_CHECKING:
    from vllm.v1.attention.ops.shardq import ShardQMetadata

_MOST_REQUESTS = 8  # each costs two launches in every layer


@dataclass(frozen=True)
class Run:
    """Rows that are consecutive both in this rank's call and in the batch. It may be empty."""

    rows: slice  # in the call
    first: int  # in the batch
    request: int
    later_rows: int  # of its request, after the run


def runs_of(split: ShardQMetadata, batch: StepBatch | None) -> list[Run] | None:
    """List two runs for each prefill, or return None if that cannot be done cheaply.

    A rank gets an early and a late part of each prompt. The count is the same on every rank,
    because ranks are compared by the order of their launches.
    """
    if batch is None or batch.row_starts is None or split.local_token_ids_cpu is None:
        return None
    starts, decodes = batch.row_starts[layout.TOKENS], split.num_decode_tokens
    requests = range(int(np.searchsorted(starts, decodes)), len(starts) - 1)
    if len(requests) > _MOST_REQUESTS or starts[-1] != decodes + sum(split.num_tokens_per_rank):
        return None
    rows = split.local_token_ids_cpu + decodes
    runs = []
    for request in requests:
        start, stop = np.searchsorted(rows, starts[request : request + 2]).tolist()
        gaps = np.flatnonzero(np.diff(rows[start:stop]) != 1)
        if len(gaps) > 1:
            return None
        middle = start + int(gaps[0]) + 1 if len(gaps) else stop
        for low, high in ((start, middle), (middle, stop)):
            first = int(rows[low]) if low < high else 0
            later = int(starts[request + 1]) - first - (high - low)
            runs.append(Run(slice(low, high), first, request, later))
    return runs


def as_own_request(snapshot: Snapshot) -> Snapshot:
    """Lay the snapshot of a run out as a request that ends with the run's last row."""
    if "query_start_loc" in snapshot.tensors or not {"output", "seq_lens"} <= {*snapshot.tensors}:
        return snapshot
    output, lengths = snapshot.tensors["output"], snapshot.tensors["seq_lens"]
    rows = output.source.shape[0] if output.source else len(output.tensor)
    indices = {
        "query_start_loc": Saved(torch.tensor([0, rows], dtype=torch.int32), Role.INDEX),
        "seq_lens": replace(lengths, tensor=lengths.tensor - snapshot.scalar("later_rows")),
    }
    return replace(snapshot, tensors=snapshot.tensors | indices)
