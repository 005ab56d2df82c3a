"""Reads a layer of routed experts: its kernel, layout, routing settings and tensors.

All of it is host state. Nothing here touches a device value.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nanprobe.engines.vllm.older import expert_tensors
from nanprobe.engines.vllm.weights import humming, linears

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

_BACKEND_FIELDS = [
    f"{x}_backend" for x in ("nvfp4", "mxfp4", "wna16", "fp8", "mxfp8", "unquantized")
]
_FORMATS = {"None": "unquantised", "torch.float8_e4m3fn": "FP8", "nvfp4": "NVFP4", "int4": "INT4"}
_FORMATS |= {"uint4": "INT4", "float4e0m3": "INT4", "float8e4m3": "FP8"}  # Humming's names
_LAYOUTS = {
    ("unquantised", "TRITON"): "plain",
    ("unquantised", "BATCHED_TRITON"): "plain",
    ("FP8", "TRITON"): "fp8.plain",
    ("FP8", "BATCHED_TRITON"): "fp8.plain",
    ("FP8", "DEEPGEMM"): "fp8.plain",
    ("FP8", "BATCHED_DEEPGEMM"): "fp8.plain",
    ("NVFP4", "EMULATION"): "nvfp4.plain",
    ("NVFP4", "VLLM_CUTLASS"): "nvfp4.cutlass",
    ("NVFP4", "FLASHINFER_CUTEDSL_BATCHED"): "nvfp4.cutlass",
    ("NVFP4", "FLASHINFER_CUTLASS"): "nvfp4.cutlass_up_first",
    ("NVFP4", "FLASHINFER_TRTLLM"): "nvfp4.trtllm",
    ("NVFP4", "MARLIN"): "nvfp4.marlin",
    ("INT4", "MARLIN"): "int4.marlin",
    ("INT4", "BATCHED_MARLIN"): "int4.marlin",
    ("INT4", "FLASHINFER_TRTLLM"): "int4.trtllm",
    ("MXFP4", "DEEPGEMM_MXFP4"): "mxfp4.deepgemm",
    ("MXFP4", "FLASHINFER_TRTLLM_MXFP4_BF16"): "mxfp4.trtllm",
    ("MXFP4", "FLASHINFER_TRTLLM_MXFP4_MXFP8"): "mxfp4.trtllm",
}
# FP8 with scales by block. These backends treat other FP8 weights otherwise.
_BLOCK_LAYOUTS = {"FLASHINFER_TRTLLM": "fp8.trtllm", "FLASHINFER_CUTLASS": "fp8.up_first"}
_MX_BLOCK = [1, 32]
# The fields of vLLM's quantisation config that hold a kernel's operands.
_ACTIVATION_SCALES = ("a1_scale", "a2_scale", "a1_gscale", "a2_gscale")
_WEIGHT_FIELDS = ("w1_scale", "w2_scale", "g1_alphas", "g2_alphas", "w1_zp", "w2_zp")
_BIASES = ("w1_bias", "w2_bias")
# After a reload the config may hold a copy of these, while captured graphs read the parameter.
_PARAMETER_OF = {
    "w1_scale": "w13_weight_scale",
    "w2_scale": "w2_weight_scale",
    "g1_alphas": "w13_weight_scale_2",
    "g2_alphas": "w2_weight_scale_2",
    "a1_scale": "w13_input_scale",
    "a2_scale": "w2_input_scale",
}
# These choose the top scores. Others have a function of the model's own, or a table of tokens.
_PLAIN_ROUTERS = ("GroupedTopKRouter", "FusedTopKRouter", "FusedTopKBiasRouter")
_SWIGLU = ("swiglu_alpha", "swiglu_beta", "swiglu_limit")
_FEW = 2  # a scale for each of the gate and up projections


@dataclass(frozen=True)
class ExpertTensors:
    """Views of a layer's expert weights and scales, under the layer's own names."""

    tensors: dict[str, Tensor]
    arguments: dict[str, str]  # for each operand of the kernel, its name in `tensors`

    @property
    def divisors(self) -> list[str]:
        return [self.arguments[each] for each in _ACTIVATION_SCALES if each in self.arguments]

    @property
    def unread(self) -> list[str]:
        """Name the scales that no kernel reads. Some checkpoints never fill them in."""
        read = {*self.arguments.values(), *map(_PARAMETER_OF.get, self.arguments)}
        return [name for name in self.tensors if name not in read]


def is_small(tensor: Tensor) -> bool:
    """Whether it has a scale or two for each expert, and not one for each block or row."""
    return tensor.dim() <= 1 or tensor.numel() <= _FEW * len(tensor)


def kernel_of(experts: RoutedExperts) -> Any:
    method = experts.quant_method
    whole = getattr(method, "moe_kernel", None) or getattr(method, "kernel", None)  # as in 0.18
    return getattr(whole, "fused_experts", method)


def kernel_name(experts: RoutedExperts, kernel: Any) -> str:
    form, backend = _format(experts), _backend(experts)
    return f"{type(kernel).__name__}, {form} {backend}".rstrip()


def tensors_of(experts: RoutedExperts) -> ExpertTensors:
    config, kernel = experts.quant_method.moe_quant_config, kernel_of(experts)
    own = linears.own_parameters(experts) | expert_tensors.loose_scales(experts)
    operands = {"w1": getattr(experts, "w13_weight", None)}
    operands["w2"] = getattr(experts, "w2_weight", None)
    for field in (*_WEIGHT_FIELDS, *_BIASES, *_ACTIVATION_SCALES):
        operands[field] = _tensor_field(config, field)
    if _layouts(experts)[0] == "mxfp4.triton":  # whose config wraps the scales in another class
        operands |= {"w1_scale": experts.w13_weight_scale, "w2_scale": experts.w2_weight_scale}
    constants = getattr(kernel, "kept_constants", None) or expert_tensors.constants(kernel)
    # A class lists the constants of all its formats, and sets those of one.
    operands |= {name: getattr(kernel, name, None) for name in constants}
    # The config may hold another view of a parameter, in which axis 0 is not the expert.
    names = {tensor.data_ptr(): name for name, tensor in own.items()}
    arguments = {}
    for field, tensor in operands.items():
        if isinstance(tensor, Tensor) and tensor.numel():
            arguments[field] = name = names.get(tensor.data_ptr(), field)
            own.setdefault(name, tensor.data)
    tensors = {
        name: _readable(experts, name, tensor)
        for name, tensor in own.items()
        if name in arguments.values() or "scale" in name
    }
    return ExpertTensors(tensors, arguments)


def describe(runner: MoERunner) -> dict[str, Any]:
    """Build the snapshot's scalars, which docs/reference/operations.md explains."""
    experts, config = runner.routed_experts, runner.moe_config
    quantization, form = experts.quant_method.moe_quant_config, _format(experts)
    is_plain = type(runner.router).__name__ in _PLAIN_ROUTERS
    is_plain &= getattr(runner.router, "_hash_indices_table", None) is None
    is_grouped = experts.use_grouped_topk
    is_mx = getattr(quantization, "quant_dtype", None) == "mxfp8"
    return _particulars(experts) | {
        "format": form,
        "backend": _backend(experts),
        "layout": _layouts(experts)[0],
        "method": type(_method(experts)).__name__,
        "block_shape": _MX_BLOCK if is_mx else getattr(quantization, "block_shape", None),
        "activation_scale": _activation_scale(experts),
        "activation": experts.activation.name.lower(),
        "swiglu": [_number(getattr(experts, name, None)) for name in _SWIGLU],
        "hidden_size": config.hidden_dim,
        "intermediate_size": config.intermediate_size_per_partition,
        "experts": experts.global_num_experts,
        "local_experts": experts.local_num_experts,
        "expert_parallel": experts.local_num_experts < experts.global_num_experts,
        "rebalanced": bool(config.moe_parallel_config.enable_eplb),
        "combines_ranks": bool(config.dp_size > 1 or config.is_sequence_parallel),
        "router": type(runner.router).__name__,
        "routing_method": config.routing_method.name,
        "scoring": experts.scoring_func if is_plain else "unknown",
        "top_k": experts.top_k,
        "groups": (is_grouped and experts.num_expert_group) or 1,
        "top_groups": (is_grouped and experts.topk_group) or 1,
        "has_bias": experts.e_score_correction_bias is not None,
        "renormalize": bool(experts.renormalize),
        "routed_scaling_factor": float(experts.routed_scaling_factor or 1),
        "weights_on_input": bool(experts.apply_router_weight_on_input),
    }


def _layouts(experts: RoutedExperts) -> list[str]:
    """Name the layout of each of the two GEMMs."""
    form, backend = _format(experts), _backend(experts)
    config = experts.quant_method.moe_quant_config
    if backend == "HUMMING":
        return humming.layouts(config)
    layout = _LAYOUTS.get((form, backend), "unknown")
    if form == "FP8" and backend in _BLOCK_LAYOUTS and _is_in_blocks(experts, backend):
        layout = _BLOCK_LAYOUTS[backend]
    if form == "MXFP4" and backend == "TRITON" and _is_in_hopper_tiles(experts):
        layout = "mxfp4.triton"
    return [layout, layout]


def _is_in_blocks(experts: RoutedExperts, backend: str) -> bool:
    """Whether FP8 weights have scales by block. Earlier releases did not shuffle TRT-LLM's."""
    if getattr(experts.quant_method.moe_quant_config, "block_shape", None) != [128, 128]:
        return False
    return backend != "FLASHINFER_TRTLLM" or experts.get_parameter("w13_weight").dim() == 4


def _is_in_hopper_tiles(experts: RoutedExperts) -> bool:
    """Whether this is gpt-oss's layout on Hopper. Earlier releases keep no such attribute."""
    storage = getattr(getattr(experts, "w13_weight_triton", None), "storage", None)
    name = getattr(getattr(storage, "layout", None), "name", None)
    return name == "HOPPER_VALUE" and experts.activation.name == "SWIGLUOAI"


def _particulars(experts: RoutedExperts) -> dict[str, Any]:
    """Build the scalars that only some kernels have."""
    (first, second), found = _layouts(experts), dict[str, Any]()
    if second != first:
        found["w2_layout"] = second
    if first == "int4.trtllm":
        found["bias_dtype"] = "bfloat16"
    if "humming" in first and "humming" in second:
        found["humming"] = humming.settings(kernel_of(experts))
    if gemms := _power_of_two_scales(experts):
        found["power_of_two_scales"] = gemms
    return found


def _power_of_two_scales(experts: RoutedExperts) -> list[int]:
    """List the GEMMs whose input is quantised with scales that are rounded up to a power of two."""
    config, backend = experts.quant_method.moe_quant_config, _backend(experts)
    if config is None or config.quant_dtype not in ("mxfp8", torch.float8_e4m3fn):
        return []
    if config.quant_dtype == "mxfp8":
        return [1, 2]
    if config.block_shape is None or backend == "FLASHINFER_CUTLASS":
        return []
    # vLLM's own quantiser does so wherever DeepGEMM is installed, whichever kernel follows.
    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

    quantizes_its_own = backend in ("FLASHINFER_TRTLLM", "HUMMING")  # the second GEMM's input
    return ([1] if quantizes_its_own else [1, 2]) if is_deep_gemm_e8m0_used() else []


def _readable(experts: RoutedExperts, name: str, tensor: Tensor) -> Tensor:
    """View MX scales as E8M0. TRT-LLM labels them E4M3, in which 1.0 would read as NaN."""
    layouts = set(_layouts(experts))
    if not layouts <= {"nvfp4.humming", "mxfp4.humming"}:  # whose scales are only reordered
        tensor = linears.readable(name, tensor, _backend(experts))
    is_mislabelled = _format(experts).startswith("MX") and tensor.dtype == torch.float8_e4m3fn
    if "scale" in name and (is_mislabelled or layouts == {"mxfp4.triton"}):
        return tensor.view(torch.float8_e8m0fnu)
    return tensor


def _method(experts: RoutedExperts) -> Any:
    """Find the method that loaded the weights, which vLLM wraps for all-to-all kernels."""
    return getattr(experts.quant_method, "old_quant_method", experts.quant_method)


def _backend(experts: RoutedExperts) -> str:
    method = _method(experts)
    found = (getattr(method, field, None) for field in _BACKEND_FIELDS)
    named = getattr(method, "kernel_backend", "").upper()  # INT4 in 0.18 and 0.20
    return next((str(each.name) for each in found if each is not None), named)


def _format(experts: RoutedExperts) -> str:
    if (config := experts.quant_method.moe_quant_config) is None:
        known = {"unquantized_backend": "unquantised", "mxfp4_backend": "MXFP4"}
        return next(
            (known[field] for field in known if hasattr(_method(experts), field)), "unknown"
        )
    dtype = str(config.weight_quant_dtype)
    if dtype == "float4e2m1":  # Humming's name for both
        return "MXFP4" if hasattr(_method(experts), "mxfp4_backend") else "NVFP4"
    return _FORMATS.get(dtype, dtype.removeprefix("torch.").upper())


def _activation_scale(experts: RoutedExperts) -> str:
    if (config := experts.quant_method.moe_quant_config) is None:
        return "none" if _format(experts) == "unquantised" else "unknown"
    if config.quant_dtype is None:
        return "none"
    if getattr(kernel_of(experts), "per_token_activation", False):
        return "row"
    if any(_tensor_field(config, each) is not None for each in _ACTIVATION_SCALES):
        return "static"
    is_whole = config.is_per_tensor and isinstance(config.quant_dtype, torch.dtype)
    return "batch" if is_whole else "row"


def _tensor_field(config: FusedMoEQuantConfig | None, field: str) -> Tensor | None:
    try:
        value = getattr(config, field, None)
    except AssertionError:  # vLLM's accessor, where a scale is wrapped in another library's class
        return None
    return value if isinstance(value, Tensor) else None


def _number(value: Any) -> float | None:
    """Convert a limit for JSON, which has no infinity. An infinite limit becomes None."""
    return None if value is None or abs(value) == torch.inf else float(value)
