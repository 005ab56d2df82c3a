"""An ATen operation is its own reference, on a CPU and in a dtype of the caller's choice."""

import torch
from torch import Tensor

from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.aten import ATEN, table
from nanprobe.operations.common.reference import Reference, Stages

# The GPU's fused attention has no CPU kernel, and its result is that of the plain call.
_OF_ATTENTION = ("query", "key", "value", "attn_mask", "is_causal", "scale")


def _evaluate(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    call = table.checked_call(snapshot)
    call["arguments"] = table.with_dtype(call["arguments"], dtype)
    tensors = {name: snapshot.tensors[name].tensor for name in table.operands(snapshot)}
    tensors = {name: each.to(table.widened(each.dtype, dtype)) for name, each in tensors.items()}
    if call["op"].startswith("_scaled_dot_product") and not call["result"]:
        tensors = {name.replace("attn_bias", "attn_mask"): each for name, each in tensors.items()}
        kept = {name: each for name, each in call["arguments"].items() if name in _OF_ATTENTION}
        call |= {"op": "scaled_dot_product_attention", "arguments": kept | {"enable_gqa": True}}
    output = table.run(call, tensors)[rows]
    is_masked = snapshot.operand("output").masked
    return {"output": output.masked_fill(output.isneginf(), 0) if is_masked else output}


REFERENCES = {ATEN: Reference(_evaluate)}
