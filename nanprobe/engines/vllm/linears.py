"""What a dense linear layer computes with: its kernel, its layout, its weights and scales."""

from typing import Any

import torch
from torch import Tensor

# A kernel divides its input by these, or by their reciprocals.
DIVISORS = ("input_scale", "input_global_scale_inv")
# These repack 8-bit scales into formats of their own, under the dtype that they came with.
_REPACKERS = ("marlin", "humming", "b12x", "w4a16")
_LAYOUTS = {
    "UnquantizedLinearMethod": "plain",
    "EmulationNvFp4LinearKernel": "nvfp4.plain",
    "CutlassNvFp4LinearKernel": "nvfp4.cutlass",
    "FlashInferCutlassNvFp4LinearKernel": "nvfp4.cutlass",
    "FlashInferCudnnNvFp4LinearKernel": "nvfp4.cutlass",
    "FlashInferCuteDslNvFp4LinearKernel": "nvfp4.cutlass",
    "FlashInferTrtllmNvFp4LinearKernel": "nvfp4.trtllm",
    "MarlinNvFp4LinearKernel": "nvfp4.marlin",
}


def is_unquantized(linear: Any) -> bool:
    return type(linear.quant_method).__name__.startswith("Unquantized")


def kernel_name(linear: Any) -> str:
    return type(_kernel(linear)).__name__


def parameters(module: Any, prefix: str = "") -> dict[str, Tensor]:
    """Views of what the module and its children hold, each under the name that kernels use."""
    found = {}
    for path, part in module.named_modules(prefix=prefix):
        kernel = kernel_name(part) if hasattr(part, "quant_method") else ""
        for name, tensor in own_parameters(part).items():
            found[f"{path}.{name}".lstrip(".")] = readable(name, tensor, kernel)
    return found


def own_parameters(module: Any) -> dict[str, Tensor]:
    """vLLM leaves the checkpoint's names in place for reloads, as aliases or as retired tensors."""
    return {
        getattr(tensor, "runtime_name", name): tensor.data
        for name, tensor in module.named_parameters(recurse=False)
        if tensor.numel() and not getattr(tensor, "retired", False)
    }


def readable(name: str, tensor: Tensor, kernel: str) -> Tensor:
    """A scale whose dtype misstates its format becomes plain bytes, which are never blamed."""
    is_repacked = any(each in kernel.lower() for each in _REPACKERS)
    if is_repacked and "scale" in name and tensor.element_size() == 1:
        return tensor.view(torch.uint8)
    return tensor


def describe(module: Any, prefix: str = "") -> dict[str, Any]:
    """The scalars for the linear layers in `module`, named as in `parameters`."""
    from vllm.model_executor.layers.linear import LinearBase

    scalars: dict[str, Any] = {}
    for path, part in module.named_modules(prefix=prefix):
        if isinstance(part, LinearBase):
            kernel = kernel_name(part)
            scalars[f"{path}.kernel".lstrip(".")] = kernel
            scalars[f"{path}.layout".lstrip(".")] = _LAYOUTS.get(kernel, "unknown")
    names = parameters(module, prefix)
    return scalars | {"divisors": [name for name in names if name.rpartition(".")[2] in DIVISORS]}


def activation_scale(linear: Any) -> str:
    """What the scale of the layer's quantised input depends on. docs/moe.md lists the values."""
    if is_unquantized(linear):
        return "none"
    if own_parameters(linear).keys() & DIVISORS:
        return "static"
    key = getattr(getattr(_kernel(linear), "config", None), "activation_quant_key", None)
    if key is None:
        return "unknown"
    return "batch" if key.scale.group_shape.is_per_tensor() else "row"


def _kernel(linear: Any) -> Any:
    """compressed-tensors hangs its kernel on the layer's scheme, and the others on the method."""
    holder = getattr(linear, "scheme", None) or linear.quant_method
    names = ("kernel", "fp8_linear")
    return next(filter(None, (getattr(holder, name, None) for name in names)), holder)
