"""Dense layers: one linear layer, an MLP of two, a norm or an activation, and the logits."""

import re
from typing import Any

import torch
from torch import Tensor

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference import functions
from nanprobe.reference.base import (
    Stages,
    UnavailableError,
    input_rows,
    operand,
    optional,
    scalar,
    working_dtype,
)
from nanprobe.reference.gemm import Gemm, checked_layout

_GATED_MLP = {"layers": ["gate_up_proj", "down_proj"], "function": {"name": "silu_and_mul"}}
_HEAD = re.compile(r"lm_head\.weight\[(\d+):\]")
# What vLLM's loaders call each operand.
_WEIGHTS = ("weight", "weight_packed", "qweight")
_SCALES = ("weight_scale_inv", "weight_scale", "scales")
_ZERO_POINTS = ("weight_zero_point", "qzeros")


def linear(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    return _project(snapshot, "", input_rows(snapshot, "input", rows, dtype), "output", "input")


def mlp(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    values = input_rows(snapshot, "input", rows, dtype)
    if snapshot.scalars.get("input_is") != "residual":
        return feed_forward(snapshot, "", values, "input")
    norm = _function(snapshot.scalars.get("norm"), "the norm before the MLP")
    values = _normalize(snapshot, f"{norm['path']}.", values, norm)
    # A quantiser comes next, and its choices depend on the last bits.
    stored = values.to(operand(snapshot, "input").tensor.dtype).to(dtype)
    return {"norm": values} | feed_forward(snapshot, "", stored.where(stored.isfinite(), values))


def feed_forward(snapshot: Snapshot, prefix: str, values: Tensor, source: str = "") -> Stages:
    """`source` names the operand that `values` are rows of, if they are."""
    known = _GATED_MLP if snapshot.operation == "gated_mlp" else {}
    described: dict[str, Any] = known | snapshot.scalars
    function = _function(described.get(f"{prefix}function"), "this MLP")
    first, last = described[f"{prefix}layers"]
    stages = _project(snapshot, f"{prefix}{first}.", values, first, source)
    stages["activation"] = functions.activate(stages[first], function)
    return stages | _project(snapshot, f"{prefix}{last}.", stages["activation"], "output")


def module(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    function = _function(snapshot.scalars.get("function"), "this module")
    values = input_rows(snapshot, "input", rows, dtype)
    if functions.is_norm(function):
        return {"output": _normalize(snapshot, "", values, function)}
    if function.get("name") in ("linear", "transposed_linear"):
        weight = operand(snapshot, "weight").tensor
        weight = weight if function["name"] == "linear" else weight.T
        return Gemm("plain", weight, dtype, bias=optional(snapshot, "bias")).run(values, "output")
    return {"output": functions.activate(values, function)}


def logits(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    """Only the logits of `head_columns`."""
    start = head_columns(snapshot).start
    weight = operand(snapshot, f"lm_head.weight[{start}:]").tensor
    head = Gemm("plain", weight, dtype, bias=optional(snapshot, f"lm_head.bias[{start}:]"))
    stages = head.run(input_rows(snapshot, "input", rows, dtype), "lm_head")
    output = stages["lm_head"]
    if cap := snapshot.scalars.get("soft_cap"):
        output = (output / float(cap)).tanh() * float(cap)
    return stages | {"output": output * float(snapshot.scalars.get("logit_scale", 1))}


def head_columns(snapshot: Snapshot) -> slice:
    for name, saved in snapshot.tensors.items():
        if match := _HEAD.fullmatch(name):
            return slice(int(match[1]), int(match[1]) + len(saved.tensor))
    raise UnavailableError("the snapshot holds no unquantised rows of lm_head")


def batch_peak(snapshot: Snapshot, name: str) -> Tensor:
    """The largest magnitude in an operand. Like the kernels, it takes in the padding rows."""
    return torch.stack(operand(snapshot, name).tensor.aminmax()).abs().max().float()


def block_shape(value: Any) -> tuple[int, int] | None:
    return (int(value[0]), int(value[1])) if value and value[0] > 0 else None


def _function(settings: Any, owner: str) -> functions.Settings:
    if not isinstance(settings, dict):
        raise UnavailableError(f"the formula of {owner} is not known")
    return settings


def _normalize(snapshot: Snapshot, prefix: str, values: Tensor, norm: functions.Settings) -> Tensor:
    weight, bias = (optional(snapshot, f"{prefix}{name}") for name in ("weight", "bias"))
    return functions.normalize(values, weight, bias, norm)


def _project(
    snapshot: Snapshot, prefix: str, values: Tensor, name: str, source: str = ""
) -> Stages:
    def setting(key: str, default: Any = None) -> Any:
        return snapshot.scalars.get(f"{prefix}{key}", default)

    def tensor(*names: str) -> Tensor | None:
        found = (optional(snapshot, f"{prefix}{each}") for each in names)
        return next((each for each in found if each is not None), None)

    if snapshot.operation in ("linear", "gated_mlp"):
        layout = "plain"
    else:
        layout = checked_layout(scalar(snapshot, f"{prefix}layout"), setting("kernel"))
    if (weight := tensor(*_WEIGHTS)) is None:
        raise UnavailableError(f"the snapshot does not hold {prefix}weight")
    is_weight_only = layout == "plain" or layout.endswith(".marlin")
    is_folded = not is_weight_only and layout != "nvfp4.plain"
    is_batch = bool(source) and setting("activation_scale") == "batch"
    gemm = Gemm(
        layout,
        weight,
        working_dtype(snapshot),
        scale=tensor(*_SCALES),
        zero_points=tensor(*_ZERO_POINTS),
        bias=tensor("bias") if setting("adds_bias", True) else None,
        alpha=tensor("alpha" if is_folded else "weight_global_scale"),
        input_scale=tensor("input_scale" if "fp8" in layout else "input_global_scale_inv"),
        batch_peak=batch_peak(snapshot, source) if is_batch else None,
        block_shape=block_shape(setting("block_shape")),
        quantizes_input=not is_weight_only,
    )
    stages = gemm.run(values, name)
    return stages | {name: stages[name][..., : setting("outputs")]}  # less the kernel's padding
