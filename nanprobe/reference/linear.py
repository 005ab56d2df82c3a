"""Unquantised linear layers, and the gated MLP made of them."""

import torch
import torch.nn.functional as F

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import Stages, operand, rows_of

_WEIGHT_ROWS = 1024  # widened at a time


def linear(snapshot: Snapshot, rows: torch.Tensor, dtype: torch.dtype) -> Stages:
    return {"output": _project(snapshot, "", rows_of(snapshot, "input", rows, dtype))}


def gated_mlp(snapshot: Snapshot, rows: torch.Tensor, dtype: torch.dtype) -> Stages:
    gate_up = _project(snapshot, "gate_up_proj.", rows_of(snapshot, "input", rows, dtype))
    gate, up = gate_up.chunk(2, -1)
    activation = F.silu(gate) * up
    output = _project(snapshot, "down_proj.", activation)
    return {"gate_up_proj": gate_up, "activation": activation, "output": output}


def _project(snapshot: Snapshot, prefix: str, values: torch.Tensor) -> torch.Tensor:
    pieces = operand(snapshot, f"{prefix}weight").tensor.split(_WEIGHT_ROWS)
    output = torch.cat([F.linear(values, piece.to(values.dtype)) for piece in pieces], -1)
    bias = snapshot.tensors.get(f"{prefix}bias")
    return output if bias is None else output + bias.tensor.to(values.dtype)
