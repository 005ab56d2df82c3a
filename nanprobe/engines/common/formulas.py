"""Recognises a norm or an activation module, and names its formula for the dense reference."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nanprobe.operations.dense.reference import normalize

Function = dict[str, Any]

_LIBRARIES = (
    "torch.",
    "transformers.",
    "vllm.model_executor.layers.",
    "vllm.model_executor.models.transformers.",
)
_CLASSES_OF = {
    "silu": ("SiLU", "SiLUActivation"),
    "gelu": ("GELUActivation",),
    "gelu_tanh": ("GELUTanh", "NewGELU", "NewGELUActivation", "FastGELU", "FastGELUActivation"),
    "quick_gelu": ("QuickGELU", "QuickGELUActivation"),
    "relu": ("ReLU",),
    "relu2": ("ReLUSquaredActivation",),
    "tanh": ("Tanh",),
    "sigmoid": ("Sigmoid",),
    "silu_and_mul": ("SiluAndMul",),
}


def describe(module: nn.Module) -> Function | None:
    """Name a module's formula, or return None. A subclass may compute anything, so gets None."""
    kind = type(module)
    if not kind.__module__.startswith(_LIBRARIES):
        return None
    try:
        if kind.__module__.startswith("transformers.models.") and kind.__name__.endswith("Norm"):
            return _by_trial(module)
        return _DESCRIBERS[kind.__name__](module)
    except Exception:  # a class that is not listed, or another release's attributes
        return None


def uses_only(module: nn.Module, method: str, known: set[str]) -> bool:
    """Whether a model's own method reads nothing of the module but the attributes named.

    Any other, such as a multiplier or a gate, would make a reference built from those a guess.
    """
    code = getattr(getattr(module, method, None), "__code__", None)
    if code is None:
        return False
    others = (getattr(module, name, None) for name in code.co_names if name not in known)
    return all(each is None or each is False or isinstance(each, nn.Dropout) for each in others)


def _gelu(module: Any, suffix: str = "") -> Function:
    is_tanh = getattr(module, "approximate", "none") == "tanh"
    return {"name": f"gelu{'_tanh' if is_tanh else ''}{suffix}"}


def _rms_norm(module: Any, weight_offset: int = 0) -> Function | None:
    if isinstance(module, nn.RMSNorm):
        eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
        return {"name": "rms_norm", "eps": eps, "axes": len(module.normalized_shape)}
    if getattr(module, "variance_size_override", None):
        return None
    return {"name": "rms_norm", "eps": module.variance_epsilon, "weight_offset": weight_offset}


def _layer_norm(module: Any) -> Function:
    return {"name": "layer_norm", "eps": module.eps, "axes": len(module.normalized_shape)}


def _swiglu(module: Any) -> Function:
    limit = module.swiglu_limit
    return {"name": "swiglu", "limit": limit, "alpha": module.alpha, "beta": module.beta}


def _swiglu_oai(module: Any) -> Function:
    constants = {"limit": module.limit, "alpha": module.alpha, "beta": 1}
    return {"name": "swiglu", "order": "gate_even", **constants}


def _named(name: str, _: nn.Module) -> Function:
    return {"name": name}


def _by_trial(module: Any) -> Function | None:
    """Find a norm's formula by running it.

    Transformers has a norm class for each model, and the name does not tell the formula. So a copy
    with made-up parameters runs one row on the CPU, and is compared with each formula.
    """
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    shapes = {name: each.shape for name, each in module.named_parameters()}
    if not shapes.keys() <= {"weight", "bias"} or len(shapes["weight"]) != 1:
        return None
    if len(inspect.signature(type(module).forward).parameters) != 2:  # it may take a gate
        return None
    steps = torch.arange(shapes["weight"][0], dtype=torch.float32, device="cpu")
    made_up = {name: (steps * len(name)).cos() for name in shapes}
    twin = copy.copy(module)
    vars(twin)["_parameters"] = dict.fromkeys(module._parameters) | made_up
    row = (steps.sin() + steps / len(steps)).view(1, 1, -1)
    result = type(module).forward(twin, row)
    for name in ("rms_norm", "layer_norm"):
        for offset in (0, 1):
            function = {"name": name, "eps": float(eps), "weight_offset": offset}
            expected = normalize(row, made_up["weight"], made_up.get("bias"), function)
            if torch.allclose(result, expected, rtol=1e-4, atol=1e-5):
                return function
    return None


_DESCRIBERS: dict[str, Callable[[Any], Function | None]] = {
    **{
        kind: functools.partial(_named, name)
        for name, kinds in _CLASSES_OF.items()
        for kind in kinds
    },
    "GELU": _gelu,
    "GeluAndMul": functools.partial(_gelu, suffix="_and_mul"),
    "MulAndSilu": lambda _: {"name": "silu_and_mul", "order": "up_first"},
    "SiluAndMulWithClamp": _swiglu,
    "SwigluOAIAndMul": _swiglu_oai,
    "SwigluStepAndMul": lambda module: {"name": "swiglu_step", "limit": module.limit},
    "SituAndMul": lambda each: {"name": "situ", "beta": each.beta, "linear_beta": each.linear_beta},
    "ActAndMulQuant": lambda module: describe(*module.children()),
    "Conv1D": functools.partial(_named, "transposed_linear"),  # GPT-2's linear layer
    "LayerNorm": _layer_norm,
    **dict.fromkeys(("RMSNorm", "TPAwareRMSNorm"), _rms_norm),
    **dict.fromkeys(
        ("GemmaRMSNorm", "TPAwareGemmaRMSNorm"), functools.partial(_rms_norm, weight_offset=1)
    ),
}
