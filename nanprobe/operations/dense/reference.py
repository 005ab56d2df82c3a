"""Dense layers in plain torch: a linear layer, an MLP, a norm, an activation, and the logits."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations import dense, operation_of
from nanprobe.operations.common.gemm import Gemm
from nanprobe.operations.common.layouts import checked_layout
from nanprobe.operations.common.reference import Reference, Stages

_GATED_MLP = {"layers": ["gate_up_proj", "down_proj"], "function": {"name": "silu_and_mul"}}
_HEAD = re.compile(r"lm_head\.weight\[(\d+):\]")
# What vLLM's loaders call each operand.
_WEIGHTS = ("weight", "weight_packed", "qweight")
_SCALES = ("weight_scale_inv", "weight_scale", "scales")
_ZERO_POINTS = ("weight_zero_point", "qzeros")
Formula = Mapping[str, Any]  # `name`, and the function's constants

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def _linear(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    return _project(snapshot, "", snapshot.input_rows("input", rows, dtype), "output", "input")


def _mlp(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    values = snapshot.input_rows("input", rows, dtype)
    if snapshot.scalars.get("input_is") != "residual":
        return feed_forward(snapshot, "", values, "input")
    norm = _function(snapshot.scalars.get("norm"), "the norm before the MLP")
    values = _apply_norm(snapshot, f"{norm['path']}.", values, norm)
    # A quantiser comes next, and its choices depend on the last bits.
    stored = values.to(snapshot.operand("input").tensor.dtype).to(dtype)
    return {"norm": values} | feed_forward(snapshot, "", stored.where(stored.isfinite(), values))


def feed_forward(snapshot: Snapshot, prefix: str, values: Tensor, source: str = "") -> Stages:
    """Compute an MLP. `source` names the operand that `values` come from, if there is one."""
    known = _GATED_MLP if operation_of(snapshot) is dense.GATED_MLP else {}
    described: dict[str, Any] = known | snapshot.scalars
    function = _function(described.get(f"{prefix}function"), "this MLP")
    first, last = described[f"{prefix}layers"]
    stages = _project(snapshot, f"{prefix}{first}.", values, first, source)
    stages["activation"] = activate(stages[first], function)
    return stages | _project(snapshot, f"{prefix}{last}.", stages["activation"], "output")


def _module(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    function = _function(snapshot.scalars.get("function"), "this module")
    values = snapshot.input_rows("input", rows, dtype)
    if is_norm(function):
        return {"output": _apply_norm(snapshot, "", values, function)}
    if function.get("name") in ("linear", "transposed_linear"):
        weight = snapshot.operand("weight").tensor
        weight = weight if function["name"] == "linear" else weight.T
        return Gemm("plain", weight, dtype, bias=snapshot.optional_weight("bias")).run(
            values, "output"
        )
    return {"output": activate(values, function)}


def _logits(snapshot: Snapshot, rows: Tensor, dtype: torch.dtype) -> Stages:
    """Compute the logits whose rows of the head were kept."""
    start = head_columns(snapshot).start
    weight = snapshot.operand(f"lm_head.weight[{start}:]").tensor
    head = Gemm("plain", weight, dtype, bias=snapshot.optional_weight(f"lm_head.bias[{start}:]"))
    stages = head.run(snapshot.input_rows("input", rows, dtype), "lm_head")
    output = stages["lm_head"]
    if cap := snapshot.scalars.get("soft_cap"):
        output = (output / float(cap)).tanh() * float(cap)
    return stages | {"output": output * float(snapshot.scalars.get("logit_scale", 1))}


def _kept_logits(snapshot: Snapshot, stored: Tensor) -> Tensor:
    return stored[..., head_columns(snapshot)].double()


def head_columns(snapshot: Snapshot) -> slice:
    for name, saved in snapshot.tensors.items():
        if match := _HEAD.fullmatch(name):
            return slice(int(match[1]), int(match[1]) + len(saved.tensor))
    raise UnavailableError("the snapshot holds no unquantised rows of lm_head")


def batch_peak(snapshot: Snapshot, name: str) -> Tensor:
    """Find an operand's largest magnitude. Like the kernels, this includes padding rows."""
    return torch.stack(snapshot.operand(name).tensor.aminmax()).abs().max().float()


def block_shape(value: Any) -> tuple[int, int] | None:
    return (int(value[0]), int(value[1])) if value and value[0] > 0 else None


def _function(settings: Any, owner: str) -> Formula:
    if not isinstance(settings, dict):
        raise UnavailableError(f"the formula of {owner} is not known")
    return settings


def _apply_norm(snapshot: Snapshot, prefix: str, values: Tensor, norm: Formula) -> Tensor:
    weight, bias = (snapshot.optional_weight(f"{prefix}{name}") for name in ("weight", "bias"))
    return normalize(values, weight, bias, norm)


def _project(
    snapshot: Snapshot, prefix: str, values: Tensor, name: str, source: str = ""
) -> Stages:
    def setting(key: str, default: Any = None) -> Any:
        return snapshot.scalars.get(f"{prefix}{key}", default)

    def tensor(*names: str) -> Tensor | None:
        found = (snapshot.optional_weight(f"{prefix}{each}") for each in names)
        return next((each for each in found if each is not None), None)

    if operation_of(snapshot) in (dense.LINEAR, dense.GATED_MLP):
        layout = "plain"
    else:
        layout = checked_layout(snapshot.scalar(f"{prefix}layout"), setting("kernel"))
    if (weight := tensor(*_WEIGHTS)) is None:
        raise UnavailableError(f"the snapshot does not hold {prefix}weight")
    is_weight_only = layout == "plain" or layout.endswith(".marlin")
    is_folded = not is_weight_only and layout != "nvfp4.plain"
    is_batch = bool(source) and setting("activation_scale") == "batch"
    gemm = Gemm(
        layout,
        weight,
        snapshot.working_dtype,
        scale=tensor(*_SCALES),
        zero_points=tensor(*_ZERO_POINTS),
        bias=tensor("bias") if setting("adds_bias", True) else None,
        alpha=tensor("alpha" if is_folded else "weight_global_scale"),
        input_scale=tensor("input_scale" if "fp8" in layout else "input_global_scale_inv"),
        batch_peak=batch_peak(snapshot, source) if is_batch else None,
        block_shape=block_shape(setting("block_shape")),
        quantizes_input=not is_weight_only,
        scales_are_powers_of_two=_has_rows(snapshot, setting("power_of_two_from_rows")),
    )
    stages = gemm.run(values, name)
    return stages | {name: stages[name][..., : setting("outputs")]}  # less the kernel's padding


def _has_rows(snapshot: Snapshot, count: int | None) -> bool:
    """Whether the call had at least this many rows, with its padding."""
    if count is None:
        return False
    given = snapshot.operand("input")
    return (given.source.shape[0] if given.source else len(given.tensor)) >= count


def activate(values: Tensor, settings: Formula) -> Tensor:
    """Apply an activation. A gated one takes the gate first, unless `order` says otherwise."""
    name = str(settings.get("name"))
    if name in _PLAIN:
        return _PLAIN[name](values)
    gate, up = _halves(values, settings.get("order", "gate_first"))
    if name in _GATED:
        return _GATED[name](gate, up, settings)
    if (plain := name.removesuffix("_and_mul")) in _PLAIN:
        return _PLAIN[plain](gate) * up
    raise UnavailableError(f"there is no reference for the function {name}")


def is_norm(settings: Formula) -> bool:
    return settings.get("name") in ("rms_norm", "layer_norm")


def normalize(
    values: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Formula
) -> Tensor:
    """Apply a norm. It gives 0 where the sum of squares overflows, as kernels do."""
    axes = tuple(range(-min(int(settings.get("axes", 1)), values.dim()), 0))
    if settings["name"] == "layer_norm":
        values = values - values.mean(axes, keepdim=True)
    values = values * (values.square().mean(axes, keepdim=True) + float(settings["eps"])).rsqrt()
    if weight is not None:
        values = values * (weight.to(values.dtype) + float(settings.get("weight_offset", 0)))
    return values if bias is None else values + bias.to(values.dtype)


def _halves(values: Tensor, order: str) -> tuple[Tensor, Tensor]:
    if order in ("gate_first", "up_first"):
        first, second = values.unflatten(-1, (2, -1)).unbind(-2)
    elif order in ("gate_even", "up_even"):
        first, second = values.unflatten(-1, (-1, 2)).unbind(-1)
    else:
        raise UnavailableError(f"there is no reference for halves in the order {order}")
    return (first, second) if order.startswith("gate") else (second, first)


def _swiglu(gate: Tensor, up: Tensor, settings: Formula) -> Tensor:
    limit = float(settings.get("limit") or torch.inf)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    alpha, beta = float(settings.get("alpha") or 1), float(settings.get("beta") or 0)
    return gate * (alpha * gate).sigmoid() * (up + beta)


def _swiglu_step(gate: Tensor, up: Tensor, settings: Formula) -> Tensor:
    limit = float(settings["limit"])
    return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def _situ(gate: Tensor, up: Tensor, settings: Formula) -> Tensor:
    def capped(values: Tensor, cap: Any) -> Tensor:
        return (values / float(cap)).tanh() * float(cap) if cap and cap > 0 else values

    return capped(gate, settings["beta"]) * gate.sigmoid() * capped(up, settings.get("linear_beta"))


_GATED = {"swiglu": _swiglu, "swiglu_step": _swiglu_step, "situ": _situ}


REFERENCES = {
    dense.LINEAR: Reference(_linear),
    dense.QUANTIZED_LINEAR: Reference(_linear),
    dense.GATED_MLP: Reference(_mlp),
    dense.MLP: Reference(_mlp),
    dense.MODULE: Reference(_module),
    dense.LOGITS: Reference(_logits, decode=_kept_logits),
}
