"""What a dense linear layer computes with: its kernel, its layout, its weights and scales."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nanprobe.engines.common import formulas

if TYPE_CHECKING:
    from vllm.model_executor.layers.linear import LinearBase

# A kernel divides its input by these, or by their reciprocals.
DIVISORS = ("input_scale", "input_global_scale_inv")
# These repack 8-bit scales into formats of their own, under the dtype that they came with.
_REPACKERS = ("marlin", "humming", "b12x", "w4a16")
_LAYOUTS = {
    "EmulationNvFp4LinearKernel": "nvfp4.plain",
    "CutlassNvFp4LinearKernel": "nvfp4.cutlass",
    "FlashInferCutlassNvFp4LinearKernel": "nvfp4.cutlass",
    "FlashInferCudnnNvFp4LinearKernel": "nvfp4.cutlass",
    "FlashInferCuteDslNvFp4LinearKernel": "nvfp4.cutlass",
    "FlashInferTrtllmNvFp4LinearKernel": "nvfp4.trtllm",
    "MarlinNvFp4LinearKernel": "nvfp4.marlin",
    "CutlassFP8ScaledMMLinearKernel": "fp8.transposed",
    "FlashInferFP8ScaledMMLinearKernel": "fp8.transposed",
    "TritonFP8ScaledMMLinearKernel": "fp8.transposed",
    "PerTensorTorchFP8ScaledMMLinearKernel": "fp8.transposed",
    "RowWiseTorchFP8ScaledMMLinearKernel": "fp8.transposed",
    "ChannelWiseTorchFP8ScaledMMLinearKernel": "fp8.transposed",
    "CutlassFp8BlockScaledMMKernel": "fp8.plain",
    "TritonFp8BlockScaledMMKernel": "fp8.plain",
    "DeepGemmFp8BlockScaledMMKernel": "fp8.plain",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel": "fp8.plain",
}
_DEEP_GEMM_FROM_ROWS = 32  # where a kernel leaves smaller batches to FlashInfer
_INT4 = ("uint4", "uint4b8")
_WRAPPED = "base_layer"


def is_unquantized(linear: torch.nn.Module) -> bool:
    """Whether a layer is unquantised. Some models subclass the method for a faster kernel."""
    return any(kind.__name__.startswith("Unquantized") for kind in type(linear.quant_method).mro())


def kernel_name(linear: LinearBase) -> str:
    return type(_kernel(linear)).__name__


def parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """List a module and all inside it, under the paths that they had before LoRA wrapped them."""
    for path, part in module.named_modules(prefix=prefix):
        if unwrapped(part) is part:
            yield ".".join(each for each in path.split(".") if each != _WRAPPED), part


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the layer inside a LoRA layer, and any other module as it is."""
    return module._modules.get(_WRAPPED) or module


def as_called(linear: nn.Module, owner: nn.Module) -> nn.Module:
    """Find the LoRA layer in `owner` that wraps this one. Without one, return the layer itself."""
    return next(each for each in owner.modules() if unwrapped(each) is linear)


def parameters(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """List the weights of a module and its children, under the names that kernels use."""
    found = {}
    for path, part in parts(module, prefix):
        kernel = kernel_name(part) if hasattr(part, "quant_method") else ""
        for name, tensor in own_parameters(part).items():
            found[f"{path}.{name}".lstrip(".")] = readable(name, tensor, kernel)
    return found


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    """List a module's own weights, without the aliases and stale tensors kept for reloads."""
    return {
        getattr(tensor, "runtime_name", name): tensor.data
        for name, tensor in module.named_parameters(recurse=False)
        if tensor.numel() and not getattr(tensor, "retired", False)
    }


def readable(name: str, tensor: Tensor, kernel: str) -> Tensor:
    """View a scale as plain bytes if its dtype misstates its format. Bytes are never blamed."""
    is_repacked = any(each in kernel.lower() for each in _REPACKERS)
    if is_repacked and "scale" in name and tensor.element_size() == 1:
        return tensor.view(torch.uint8)
    return tensor


def describe(module: nn.Module, prefix: str = "") -> dict[str, Any]:
    """Build the scalars for the linear layers in `module`, named as in `parameters`."""
    from vllm.model_executor.layers.linear import LinearBase

    scalars: dict[str, Any] = {}
    for path, part in parts(module, prefix):
        if isinstance(part, LinearBase):
            scalars |= {f"{path}.{key}".lstrip("."): each for key, each in _settings(part).items()}
    names = parameters(module, prefix)
    return scalars | {"divisors": [name for name in names if name.rpartition(".")[2] in DIVISORS]}


def structure(mlp: nn.Module, prefix: str = "") -> dict[str, Any]:
    """Build the scalars `layers` and `function`, for two linear layers around an activation."""
    from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

    children = {name: unwrapped(each) for name, each in mlp.named_children()}
    layers = [name for name, each in children.items() if isinstance(each, LinearBase)]
    layers.sort(key=lambda name: isinstance(children[name], RowParallelLinear))
    known = {name: found for name, each in children.items() if (found := formulas.describe(each))}
    is_plain = (
        [isinstance(children[name], RowParallelLinear) for name in layers] == [False, True]
        and not children[layers[0]].skip_bias_add
        and len(known) == 1
        and formulas.uses_only(mlp, "forward", {*layers, *known})
    )
    found = {"layers": layers, "function": next(iter(known.values())) if is_plain else None}
    return {f"{prefix}.{key}".lstrip("."): value for key, value in found.items()}


def activation_scale(linear: LinearBase) -> str:
    """Say what the scale of the layer's quantised input depends on: a row, the batch or nothing."""
    if is_unquantized(linear):
        return "none"
    if own_parameters(linear).keys() & DIVISORS:
        return "static"
    key = getattr(getattr(_kernel(linear), "config", None), "activation_quant_key", None)
    if key is None:
        return "unknown"
    return "batch" if key.scale.group_shape.is_per_tensor() else "row"


def _settings(linear: LinearBase) -> dict[str, Any]:
    """Describe one layer. Under tensor parallelism, only the first rank adds a summed bias."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    kernel, name = _kernel(linear), kernel_name(linear)
    is_later_rank = isinstance(linear, RowParallelLinear) and linear.tp_rank > 0
    block = getattr(kernel, "weight_group_shape", None)
    return {
        "kernel": name,
        "layout": _layout(linear),
        "activation_scale": activation_scale(linear),
        "block_shape": None if block is None else list(block),
        "outputs": getattr(linear, "output_size_per_partition", linear.output_size),
        "power_of_two_from_rows": _power_of_two_from_rows(kernel),
        "adds_bias": not (linear.skip_bias_add or is_later_rank),
    }


def _power_of_two_from_rows(kernel: Any) -> int | None:
    """From how many rows the input's scales are rounded up to a power of two, as DeepGEMM's are."""
    if getattr(getattr(kernel, "fallback", None), "use_deep_gemm_e8m0", False):
        return _DEEP_GEMM_FROM_ROWS
    return 0 if getattr(kernel, "use_deep_gemm_e8m0", False) else None


def _layout(linear: LinearBase) -> str:
    if is_unquantized(linear):
        return "plain"
    return (
        "int4.marlin" if _is_int4_marlin(linear) else _LAYOUTS.get(kernel_name(linear), "unknown")
    )


def _is_int4_marlin(linear: LinearBase) -> bool:
    """Whether this is plain INT4 Marlin. The class also runs 8 bits and other input forms."""
    if kernel_name(linear) != "MarlinLinearKernel":
        return False
    config = _kernel(linear).config
    is_plain = config.act_type.itemsize == 2 and not getattr(config, "has_g_idx", False)
    return is_plain and str(config.weight_type) in _INT4


def _kernel(linear: LinearBase) -> Any:
    """Find a layer's kernel: on its scheme in compressed-tensors, and otherwise on its method."""
    holder = getattr(linear, "scheme", None) or linear.quant_method
    names = ("kernel", "fp8_linear")
    return next(filter(None, (getattr(holder, name, None) for name in names)), holder)
