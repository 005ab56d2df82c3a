"""How a recurrent call is replayed, changed by what-ifs, and cut down to some of its requests."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from nanprobe.incident.record import Record
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.replay import (
    CONTIGUOUS,
    REQUEST_ALONE,
    WIDER_DTYPE,
    ZERO_PADDING,
    Change,
    Replay,
    with_tensors,
)
from nanprobe.operations.common.rows import Part, holding
from nanprobe.operations.recurrent import RECURRENT
from nanprobe.operations.recurrent.kernels import KERNELS
from nanprobe.operations.recurrent.requests import requests_of


def _zero_state(snapshot: Snapshot, _: Record) -> Snapshot | None:
    kept = {name: snapshot.operand(name) for name in ("state", "conv_state")}
    zeros = {name: replace(x, tensor=torch.zeros_like(x.tensor)) for name, x in kept.items()}
    return with_tensors(snapshot, zeros if len(kept["state"].tensor) else {})


def _reindex(snapshot: Snapshot, parts: Sequence[Part], _: int) -> None:
    """A request that loses its first rows goes on from the same state."""
    requests = [requests_of(snapshot, torch.tensor([part.rows.start]))[0] for part in parts]
    places = [each.place for each in requests]
    entries = [each.entry for each in requests if each.entry >= 0]
    sizes = [len(part.rows) for part in parts]
    indices = {
        "query_start_loc": [0, *itertools.accumulate(sizes)],
        "seq_lens": [each.context + size for each, size in zip(requests, sizes, strict=True)],
        "state_index": [entries.index(each.entry) if each.entry >= 0 else -1 for each in requests],
    }
    for name, values in indices.items():
        old = snapshot.tensors[name]
        snapshot.tensors[name] = holding(old, old.tensor.new_tensor(values))
    chosen = dict.fromkeys(("state", "conv_state"), entries)
    for name, rows in (chosen | dict.fromkeys(("state_peaks", "conv_state_peak"), places)).items():
        old = snapshot.operand(name)
        snapshot.tensors[name] = holding(old, old.tensor[rows])


_ZERO_STATE = Change(
    "zero_state",
    action="starting from a state of zeros",
    meaning="the fault depends on the state that earlier tokens left",
    edit=_zero_state,
)
REPLAYS = {
    RECURRENT: Replay(
        KERNELS,
        what_ifs=(ZERO_PADDING, CONTIGUOUS, WIDER_DTYPE, REQUEST_ALONE, _ZERO_STATE),
        reindex=_reindex,
    )
}
