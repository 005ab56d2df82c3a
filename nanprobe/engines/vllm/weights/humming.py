"""Reads what Humming decided for a layer of experts: the weights' layout, and the kernels' shapes.

Humming chooses a layout for each GEMM, from the GPU, the dtypes and even the weights' values.
"""

import dataclasses
import json
from typing import Any

# By the dtypes of the weights and of their scales, for 16-bit activations.
_LAYOUTS = {
    ("uint4", "bfloat16"): "int4.humming",
    ("uint4", "float16"): "int4.humming",
    ("float4e0m3", "bfloat16"): "int4.humming_signed",
    ("float4e0m3", "float16"): "int4.humming_signed",
    ("float4e2m1", "float8e4m3"): "nvfp4.humming",
    ("float4e2m1", "float8e8m0"): "mxfp4.humming",
}


def layouts(config: Any) -> list[str]:
    """Name the layout of each of the two GEMMs. `config` is vLLM's quantisation config."""
    try:
        return [
            _layout(getattr(config, f"{each}_humming_config"))
            if getattr(config, f"{each}_hadamard_block_size") <= 1
            else "unknown"
            for each in ("w1", "w2")
        ]
    except AttributeError:  # an earlier Humming, whose layouts have not been read
        return ["unknown", "unknown"]


def settings(kernel: Any) -> dict[str, Any]:
    """Collect all that decides which of Humming's kernels a call runs."""
    tuning = {"w13": kernel.w13_tuning_config_str, "w2": kernel.w2_tuning_config_str}
    return {
        "layers": [json.loads(kernel.humming_configs[each].to_str()) for each in tuning],
        "tuning": [json.loads(each) for each in tuning.values()],
        "compute": kernel.compute_config,
        "activation": dataclasses.asdict(kernel.activation_config),
    }


def _layout(layer: Any) -> str:
    if not layer.is_group_weight_scale or layer.is_fp_zero_point or layer.use_raw_weight:
        return "unknown"
    if layer.use_fused_e8m0_scale:
        is_known = layer.use_packed_k_layout and str(layer.a_dtype) == "float8e4m3"
        return "mxfp4.humming_fp8" if is_known else "unknown"
    if layer.a_dtype.num_bits != 16 or layer.use_native_dequant:
        return "unknown"
    layout = _LAYOUTS.get((str(layer.b_dtype), str(layer.bs_dtype)), "unknown")
    # In float16, E8M0 scales are cut down to five bits.
    return "unknown" if layout == "mxfp4.humming" and str(layer.c_dtype) == "float16" else layout
