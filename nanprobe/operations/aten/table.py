"""The ATen operations that a snapshot may name, and how their arguments are written down.

All are plain arithmetic. None reads a file, draws random numbers or indexes memory by its operands'
values unchecked, so a stranger's snapshot can do no more than fail.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import FLOATS, dtype_name
from nanprobe.text import clipped

# In inference mode an operation such as `linear` arrives whole, and otherwise as its parts.
_TABLE = """
    add sub rsub mul div true_divide floor_divide remainder fmod neg reciprocal lerp addcmul addcdiv
    pow square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logit xlogy lgamma digamma erfinv
    sin cos tan asin acos sinh cosh acosh atanh
    sigmoid tanh silu gelu elu glu mish softplus leaky_relu hardswish log_sigmoid
    linear matmul mm bmm mv dot addmm baddbmm addmv outer
    convolution conv1d conv2d conv3d
    sum mean prod var std cumsum cumprod logsumexp linalg_vector_norm
    softmax _softmax log_softmax _log_softmax _safe_softmax
    layer_norm native_layer_norm rms_norm _fused_rms_norm group_norm
    scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention
    mse_loss nll_loss_forward nll_loss_nd cross_entropy_loss kl_div
    _to_copy to type_as copy
"""
NAMES = frozenset(_TABLE.split())
_NOT_ARITHMETIC = ("out", "device", "layout", "pin_memory", "non_blocking", "memory_format")
_DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}


def pure_name(name: str) -> str:
    """Name the twin of an in-place operation that returns its result."""
    return name.removesuffix("_")


def wider(dtype: torch.dtype) -> torch.dtype:
    """Choose a dtype with more range. bfloat16 already has that of float32."""
    return torch.float32 if torch.finfo(dtype).max < 1e38 else torch.float64


def widened(dtype: torch.dtype, wide: torch.dtype | None) -> torch.dtype:
    return wide if wide and dtype.is_floating_point else dtype


def describe(op: str, arguments: Mapping[str, Any], position: int) -> dict[str, Any]:
    """Write down all of a call but its tensors' values."""
    given = {name: each for name, each in arguments.items() if name not in _NOT_ARITHMETIC}
    tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
    others = {name: _plain(each) for name, each in given.items() if name not in tensors}
    # A snapshot's tensors have an axis, and type promotion tells those that had none.
    axisless = [name for name, each in tensors.items() if not each.dim()]
    return {"op": op, "arguments": others, "axisless": axisless, "result": position}


def _plain(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__


def operands(snapshot: Snapshot) -> list[str]:
    return [name for name, each in snapshot.tensors.items() if each.role != Role.OUTPUT]


def checked_call(snapshot: Snapshot) -> dict[str, Any]:
    """Give the call for `run`, if it is in the table and its result has the recorded size."""
    op = str(snapshot.scalar("op"))
    if (name := pure_name(op.removeprefix("aten."))) not in NAMES or not op.startswith("aten."):
        raise UnavailableError(f"{clipped(op, 80)} is not in nanprobe's table of operations")
    cut = [
        key for key, x in snapshot.tensors.items() if x.source and len(x.tensor) < x.source.shape[0]
    ]
    if missing := snapshot.omitted + cut:
        raise UnavailableError(f"the snapshot does not hold all of {missing[0]}")
    call = {key: snapshot.scalar(key) for key in ("arguments", "axisless", "result")}
    call |= {"op": name, "arguments": dict(call["arguments"]), "result": int(call["result"])}
    if not call["arguments"].keys().isdisjoint(_NOT_ARITHMETIC):
        raise UnavailableError("its arguments are not those of a recorded call")
    tensors = {key: snapshot.tensors[key].tensor.to("meta") for key in operands(snapshot)}
    if run(call, tensors).shape != snapshot.operand("output").tensor.shape:
        raise UnavailableError("the recorded output does not fit the operands")
    return call


def with_dtype(arguments: Mapping[str, Any], wide: torch.dtype) -> dict[str, Any]:
    """Change a call's arguments so that it computes in `wide`."""
    named = [key for key, each in arguments.items() if isinstance(each, str) and each in _DTYPES]
    changed = {**arguments, **dict.fromkeys(named, dtype_name(wide))}
    return changed | {"half_to_float": False} if "half_to_float" in changed else changed


def run(call: dict[str, Any], tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    arguments = {name: x[0] if name in call["axisless"] else x for name, x in tensors.items()}
    for name, value in call["arguments"].items():
        if value in ("NaN", "Infinity", "-Infinity"):  # as a snapshot's file spells them
            value = float(value)
        elif name.endswith("dtype") and value:
            value = getattr(torch, value)
        arguments[name] = value
    results = getattr(torch.ops.aten, call["op"])(**arguments)
    output: torch.Tensor = results if torch.is_tensor(results) else results[call["result"]]
    return output if output.dim() else output[None]


def run_aten(call: torch.Tensor, **tensors: torch.Tensor) -> dict[str, torch.Tensor]:
    """Run the ATen operation that `call` names, in JSON, with its other arguments."""
    import json

    return {"output": run(json.loads(bytes(call.tolist())), tensors)}
