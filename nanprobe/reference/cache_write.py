"""The write of MLA's latents to the KV cache."""

import torch
from torch import Tensor

from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics import fp8
from nanprobe.reference.base import Reach, Stages, operand, rows_of, scalar


def write(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    """Gives what the slots should hold. A format with scales in each row is not rounded."""
    parts = [rows_of(snapshot, name, rows, dtype).flatten(1) for name in ("kv_c", "k_pe")]
    entries, stored = torch.cat(parts, 1), operand(snapshot, "output").tensor
    if fp8.is_fp8(stored):
        entries = fp8.rounded(entries / float(scalar(snapshot, "k_scale")), stored.dtype)
    return {"output": entries}


def reach(snapshot: Snapshot, rows: Tensor) -> Reach:
    written = rows[rows_of(snapshot, "slot_mapping", rows, torch.int64) >= 0]
    return Reach(written, written, "a row with no slot is not written")
