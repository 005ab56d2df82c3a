"""Plain CPU versions of the watched kernels. They need neither vLLM nor a GPU."""

import torch

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference import linear, merge, prefill, sampler
from nanprobe.reference.base import Reference, Stages, UnavailableError

__all__ = ["UnavailableError", "evaluate", "require"]

# A snapshot is a stranger's file: it picks from this table, and never names a function itself.
_REFERENCES: dict[str, Reference] = {
    "mla_prefill": prefill.attention,
    "merge": merge.merge,
    "linear": linear.linear,
    "gated_mlp": linear.gated_mlp,
    "sampler": sampler.sampler,
}


def require(operation: str) -> Reference:
    if operation not in _REFERENCES:
        raise UnavailableError(f"there is no reference for the operation {operation}")
    return _REFERENCES[operation]


def evaluate(snapshot: Snapshot, rows: torch.Tensor, dtype: torch.dtype = torch.float32) -> Stages:
    """Compute the given rows, which must be in ascending order."""
    run = require(snapshot.operation)
    try:
        with torch.inference_mode():
            return run(snapshot, rows, dtype)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise UnavailableError(f"the operands do not fit together ({error})") from error
