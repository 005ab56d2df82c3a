"""Activations and norms, under the names that a snapshot may give them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanprobe.reference.base import UnavailableError

Settings = Mapping[str, Any]  # `name`, and the function's constants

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


def activate(values: Tensor, settings: Settings) -> Tensor:
    """A gated function takes the gate and then the up projection, unless `order` says otherwise."""
    name = str(settings.get("name"))
    if name in _PLAIN:
        return _PLAIN[name](values)
    gate, up = _halves(values, settings.get("order", "gate_first"))
    if name in _GATED:
        return _GATED[name](gate, up, settings)
    if (plain := name.removesuffix("_and_mul")) in _PLAIN:
        return _PLAIN[plain](gate) * up
    raise UnavailableError(f"there is no reference for the function {name}")


def is_norm(settings: Settings) -> bool:
    return settings.get("name") in ("rms_norm", "layer_norm")


def normalize(
    values: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings
) -> Tensor:
    """Gives 0 where the sum of squares overflows, as kernels do."""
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


def _swiglu(gate: Tensor, up: Tensor, settings: Settings) -> Tensor:
    limit = float(settings.get("limit") or torch.inf)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    alpha, beta = float(settings.get("alpha") or 1), float(settings.get("beta") or 0)
    return gate * (alpha * gate).sigmoid() * (up + beta)


def _swiglu_step(gate: Tensor, up: Tensor, settings: Settings) -> Tensor:
    limit = float(settings["limit"])
    return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def _situ(gate: Tensor, up: Tensor, settings: Settings) -> Tensor:
    def capped(values: Tensor, cap: Any) -> Tensor:
        return (values / float(cap)).tanh() * float(cap) if cap and cap > 0 else values

    return capped(gate, settings["beta"]) * gate.sigmoid() * capped(up, settings.get("linear_beta"))


_GATED = {"swiglu": _swiglu, "swiglu_step": _swiglu_step, "situ": _situ}
