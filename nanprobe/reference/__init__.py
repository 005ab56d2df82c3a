"""Plain CPU versions of the watched kernels. They need neither vLLM nor a GPU."""

from collections.abc import Callable

import torch

from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS
from nanprobe.reference import cache_write, linear, merge, moe, paged, prefill, sampler
from nanprobe.reference.base import Reach, Reference, Stages, UnavailableError, fitting

__all__ = ["UnavailableError", "evaluate", "reach", "require"]

# A snapshot is a stranger's file: it picks from this table, and never names a function itself.
_REFERENCES: dict[str, Reference] = {
    "mla_prefill": prefill.attention,
    "merge": merge.merge,
    "mla_decode": paged.mla_decode,
    "attention": paged.attention,
    "kv_write": cache_write.write,
    "moe": moe.moe,
    "linear": linear.linear,
    "quantized_linear": linear.linear,
    "gated_mlp": linear.mlp,
    "mlp": linear.mlp,
    "module": linear.module,
    "logits": linear.logits,
    "sampler": sampler.sampler,
}
_REACHES: dict[str, Callable[[Snapshot, torch.Tensor], Reach]] = {
    "mla_decode": paged.reach,
    "attention": paged.reach,
    "kv_write": cache_write.reach,
    "moe": moe.reach,
    "sampler": sampler.reach,
}
_WITHOUT = {
    "hidden_states": "this site only watches values pass, and computes nothing",
    "embeddings": "this site only watches values pass, and computes nothing",
    "opaque_attention": "the cache of sparse or context-parallel attention is not kept",
}


def require(operation: str) -> Reference:
    if operation not in _REFERENCES:
        unknown = f"there is no reference for the operation {operation}"
        raise UnavailableError(_WITHOUT.get(operation, unknown))
    return _REFERENCES[operation]


def evaluate(snapshot: Snapshot, rows: torch.Tensor, dtype: torch.dtype = torch.float32) -> Stages:
    """Compute the given rows, which must be in ascending order and within `reach`."""
    run = require(snapshot.operation)
    with fitting(), torch.inference_mode():
        return run(snapshot, rows, dtype)


def reach(snapshot: Snapshot, rows: torch.Tensor) -> Reach:
    """Which of these rows can be computed, in ascending order. Raises if none can."""
    require(snapshot.operation)
    outputs = snapshot.with_role("output")
    if not outputs:
        raise UnavailableError("the snapshot does not hold the output")
    output = outputs.get("output") or next(iter(outputs.values()))
    is_narrow = output.tensor.dtype not in FLOATS or output.tensor.element_size() == 1
    if is_narrow and snapshot.operation != "kv_write":
        raise UnavailableError("the kernel quantised its output, with a scale that was not kept")
    held = output.held(rows.unique())
    if not len(held := held[held < snapshot.live_rows]):
        raise UnavailableError("the snapshot holds none of the rows")
    with fitting(), torch.inference_mode():
        narrow = _REACHES.get(snapshot.operation)
        found = narrow(snapshot, held) if narrow else Reach(held, held)
        if not len(found.rows):
            raise UnavailableError(found.why or "no request owns the rows")
        if others := snapshot.scalars.get("unmodelled"):
            return Reach(found.rows, held[:0], f"it has no model of {others[0]}")
    if len(found.exact) < len(held):
        return found
    return Reach(held, held, "the snapshot keeps only some rows")
