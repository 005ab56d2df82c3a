"""Operands of the experts' kernels that releases up to 0.33 hold and do not declare."""

from typing import Any

from torch import Tensor, nn

# compressed-tensors sets these as plain attributes.
_SCALES = ("w13_weight_scale_2", "w2_weight_scale_2", "w13_input_scale", "w2_input_scale")
_CONSTANTS = ("g1_scale_c", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")


def loose_scales(experts: Any) -> dict[str, Tensor]:
    found = {name: getattr(experts, name, None) for name in _SCALES}
    return {
        name: scale
        for name, scale in found.items()
        if isinstance(scale, Tensor) and not isinstance(scale, nn.Parameter)
    }


def constants(kernel: Any) -> tuple[str, ...]:
    """Name the tensors that later releases list as the kernel's `kept_constants`."""
    if not type(kernel).__name__.startswith("TrtLlmNvFp4"):
        return ()
    return tuple(name for name in _CONSTANTS if hasattr(kernel, name))
