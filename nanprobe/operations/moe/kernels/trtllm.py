"""TRT-LLM's experts, which route and run both GEMMs in one call, in four formats."""

from collections.abc import Callable
from typing import Any

import torch

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import as_integers
from nanprobe.operations.common.call import Builds, Call, Launch, integer, real
from nanprobe.operations.moe import routing
from nanprobe.operations.moe.kernels import operands
from nanprobe.operations.spec import Release

# FlashInfer's parameter for each of vLLM's operands.
_WEIGHTS = {
    "w1": "gemm1_weights",
    "w1_scale": "gemm1_weights_scale",
    "w2": "gemm2_weights",
    "w2_scale": "gemm2_weights_scale",
}
_NVFP4_SCALES = {
    "g1_scale_c": "output1_scale_scalar",
    "g1_alphas": "output1_scale_gate_scalar",
    "g2_alphas": "output2_scale_scalar",
    "a1_gscale": "input_scale",
}
_CONSTANTS = {name: name for name in ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")}
_BIASES = {"w1_bias": "gemm1_bias", "w2_bias": "gemm2_bias"}
# The values of FlashInfer's enums, by vLLM's names.
_ROUTING = {"Renormalize": 1, "DeepSeekV3": 2, "RenormalizeNaive": 4, "SigmoidRenorm": 6}
_ROUTING |= {"MiniMax2": 7, "Sigmoid": 8}
_ACTIVATIONS = {"silu": 3, "swigluoai_uninterleave": 3, "gelu": 4, "gelu_tanh": 4}
_ACTIVATIONS |= {"relu2_no_mul": 6, "swiglustep": 7, "situ": 10, "swigluoai": 3}
# The last releases known to convert an operand after the point at which it is saved.
_LAST_WITH_FLOAT32_LOGITS = (0, 20)
_LAST_WITH_PACKED_ROUTING = (0, 27)


def prepare(snapshot: Snapshot, release: Release) -> Call:
    layout, kind = snapshot.scalar("layout"), snapshot.scalar("activation_scale")
    if layout not in _LAUNCHES:
        raise UnavailableError("the weights do not lie in a layout of TRT-LLM's that is known")
    if layout == "nvfp4.trtllm" and kind != "static":
        raise UnavailableError("vLLM scaled each row of the input in a way that is not rebuilt")
    places = routing.local_places(snapshot)
    offsets = {expert - place for expert, place in places.items()}
    if len(offsets) != 1:
        raise UnavailableError("this rank's experts are not one run")
    call = operands.call_with_input(_LAUNCHES[layout], snapshot)
    call.scalars |= {
        "num_experts": integer(snapshot, "experts"),
        "local_num_experts": len(places),
        "local_expert_offset": int(offsets.pop()),
        "top_k": integer(snapshot, "top_k"),
        "intermediate_size": integer(snapshot, "intermediate_size"),
    }
    _add_routing(call, snapshot, release)
    needed = _WEIGHTS | (_NVFP4_SCALES if layout == "nvfp4.trtllm" else {})
    optional = _CONSTANTS | (_BIASES if layout == "mxfp4.trtllm" else {})
    operands.add_weights(call, snapshot, needed, optional)
    output = snapshot.operand("output").tensor
    if output.dim() == 3:
        call.scalars["do_finalize"] = False
        call.is_unordered = "topk_ids" not in snapshot.tensors
    if layout in _QUANTISERS:
        call.builds = Builds(*_QUANTISERS[layout], "flashinfer", "quantiser of the input")
    else:
        call.packages = ("flashinfer",)
    if layout == "int4.trtllm":
        call.scalars["routed_scaling_factor"] = None  # which vLLM never passes to this kernel
    else:
        call.scalars["activation_type"] = _code(_ACTIVATIONS, snapshot, "activation")
    if layout == "mxfp4.trtllm":
        call.scalars |= {"quantizes": kind != "none", "width": output.shape[-1]}
    if layout == "fp8.trtllm":
        call.scalars["use_ue8m0"] = operands.has_power_of_two_scales(snapshot)
    return call


def _add_routing(call: Call, snapshot: Snapshot, release: Release) -> None:
    if "topk_ids" in snapshot.tensors:
        call.scalars |= {"n_group": 0, "topk_group": 0, "routed_scaling_factor": None}
        call.scalars["routing_method_type"] = 1  # not used
        ids = snapshot.tensors["topk_ids"].tensor.int()
        weights = snapshot.operand("topk_weights")
        if release <= _LAST_WITH_PACKED_ROUTING:
            call.add("topk_ids", ids << 16 | as_integers(weights.tensor.bfloat16()))
        else:
            call.add("topk_ids", ids)
            call.add("topk_weights", weights)
        return
    if "Modular" in str(snapshot.scalars.get("kernel")):
        raise UnavailableError("the routing that the kernel was given was not kept")
    method = _code(_ROUTING, snapshot, "routing_method")
    is_grouped = method == _ROUTING["DeepSeekV3"]
    call.scalars |= {
        "n_group": integer(snapshot, "groups") * is_grouped,
        "topk_group": integer(snapshot, "top_groups") * is_grouped,
        "routed_scaling_factor": real(snapshot, "routed_scaling_factor"),
        "routing_method_type": method,
    }
    logits = snapshot.operand("router_logits")
    is_int4 = snapshot.scalar("layout") == "int4.trtllm"
    is_widened = is_grouped and (is_int4 or release <= _LAST_WITH_FLOAT32_LOGITS)
    call.add("routing_logits", logits.tensor.float() if is_widened else logits)
    if snapshot.scalar("has_bias"):
        bias = snapshot.operand(routing.BIAS).tensor
        is_rounded = snapshot.scalars.get("bias_dtype") == "bfloat16"
        call.add("routing_bias", bias.bfloat16() if is_rounded else bias)


def _code(table: dict[str, int], snapshot: Snapshot, name: str) -> int:
    if (value := str(snapshot.scalar(name))) not in table:
        raise UnavailableError(f"FlashInfer's code for the {name} {value} is not known")
    return table[value]


def trtllm_nvfp4(
    build: Any, input: torch.Tensor, input_scale: torch.Tensor, **arguments: Any
) -> dict[str, torch.Tensor]:
    values, scales = build(input, input_scale)
    return as_recorded(trtllm_fp4(values, scales, input.shape[1], arguments))


def vllm_to_nvfp4(input: torch.Tensor, scale: torch.Tensor) -> Any:
    from vllm._custom_ops import scaled_fp4_quant

    return scaled_fp4_quant(input, scale, is_sf_swizzled_layout=False)


def flashinfer_to_nvfp4(input: torch.Tensor, scale: torch.Tensor) -> Any:
    from flashinfer import fp4_quantize

    # vLLM has a scale for each expert, and its quantiser reads the first.
    return fp4_quantize(input.contiguous(), scale.flatten()[:1], is_sf_swizzled_layout=False)


def trtllm_mxfp4(
    input: torch.Tensor, quantizes: bool, width: int, **arguments: Any
) -> dict[str, torch.Tensor]:
    from flashinfer import mxfp8_quantize

    values, scales = input, None
    if quantizes:
        values, scales = mxfp8_quantize(input, False, alignment=256, backend="cute-dsl")
    unset = ["output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar"]
    return as_recorded(trtllm_fp4(values, scales, width, dict.fromkeys(unset) | arguments))


def trtllm_fp4(
    values: torch.Tensor, scales: torch.Tensor | None, width: int, arguments: dict[str, Any]
) -> Any:
    """FlashInfer takes every kind of 8-bit scale under the dtype e4m3."""
    from flashinfer import fused_moe

    if "topk_weights" in arguments:
        arguments["topk_ids"] = arguments["topk_ids"], arguments.pop("topk_weights")
    kernel = fused_moe.trtllm_fp4_block_scale_moe
    if "topk_ids" in arguments:
        kernel = fused_moe.trtllm_fp4_block_scale_routed_moe
    for name in ("gemm1_weights_scale", "gemm2_weights_scale"):
        arguments[name] = arguments[name].view(torch.float8_e4m3fn)
    if scales is not None:
        scales = scales.view(torch.float8_e4m3fn).reshape(len(values), -1)
    unset = dict.fromkeys(["routing_bias", "gemm1_bias", "gemm2_bias"])
    unset |= dict.fromkeys(["gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"])
    if arguments.get("do_finalize", True):
        arguments["output"] = values.new_full((len(values), width), torch.nan, dtype=torch.bfloat16)
    return kernel(hidden_states=values, hidden_states_scale=scales, **(unset | arguments))


def trtllm_int4(input: torch.Tensor, **arguments: Any) -> dict[str, torch.Tensor]:
    from flashinfer import fused_moe

    unset = dict.fromkeys(["routing_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"])
    result = fused_moe.trtllm_mxint4_block_scale_moe(hidden_states=input, **(unset | arguments))
    return as_recorded(result)


def vllm_to_fp8(input: torch.Tensor, use_ue8m0: bool) -> Any:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return per_token_group_quant_fp8(input, 128, column_major_scales=True, use_ue8m0=use_ue8m0)


def torch_to_fp8(input: torch.Tensor, use_ue8m0: bool) -> Any:
    groups = torch.unflatten(input.float(), 1, (-1, 128))
    scales = groups.abs().amax(2).clamp(min=1e-10) / 448
    scales = scales.log2().ceil().exp2() if use_ue8m0 else scales
    return (groups / scales[..., None]).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn), scales


def trtllm_fp8(
    build: Any, input: torch.Tensor, use_ue8m0: bool, **arguments: Any
) -> dict[str, torch.Tensor]:
    from flashinfer import fused_moe

    values, scales = build(input, use_ue8m0)
    if "topk_weights" in arguments:
        arguments["topk_ids"] = arguments["topk_ids"], arguments.pop("topk_weights")
    kernel = fused_moe.trtllm_fp8_block_scale_moe
    if "topk_ids" in arguments:
        kernel = fused_moe.trtllm_fp8_block_scale_routed_moe
    result = kernel(
        hidden_states=values,
        hidden_states_scale=scales.T.contiguous(),
        use_shuffled_weight=True,
        weight_layout=fused_moe.WeightLayout.BlockMajorK,
        **({"routing_bias": None} | arguments),
    )
    return as_recorded(result)


def as_recorded(result: Any) -> dict[str, torch.Tensor]:
    """Gather a deferred output by its map. A routing weight that is not finite spoils its row."""
    if isinstance(result, torch.Tensor) or len(result) == 1:
        return {"output": result if isinstance(result, torch.Tensor) else result[0]}
    slots, weights, places = result
    places = places.view(*weights.shape, 1).long()
    parts = slots[places[..., 0].clamp(0, len(slots) - 1)].masked_fill(places < 0, 0)
    return {"output": parts + 0 * weights[..., None]}


_QUANTISERS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "nvfp4.trtllm": (vllm_to_nvfp4, flashinfer_to_nvfp4),
    "fp8.trtllm": (vllm_to_fp8, torch_to_fp8),
}
_LAUNCHES: dict[str, Launch] = {
    "nvfp4.trtllm": trtllm_nvfp4,
    "mxfp4.trtllm": trtllm_mxfp4,
    "int4.trtllm": trtllm_int4,
    "fp8.trtllm": trtllm_fp8,
}
