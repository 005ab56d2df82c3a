"""How each quantised format stores one matrix, and what config.json says about it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rig import marlin, nvfp4

# Takes a matrix and its standard deviation, and gives the tensors under their suffixes.
Format = Callable[[Tensor, float], dict[str, Tensor]]

# What calibration would have found: no input of a projection is larger than this.
_LARGEST_ACTIVATION = 16.0
_NVFP4_RANGE = nvfp4.FP8_MAX * nvfp4.E2M1_MAX
_INT4_GROUP = _MX_GROUP = 32
_FP8_BLOCK = 128


def plain(matrix: Tensor, std: float) -> dict[str, Tensor]:
    return {"weight": matrix.bfloat16()}


def compressed_nvfp4(matrix: Tensor, std: float) -> dict[str, Tensor]:
    # From `std` and not the values: vLLM wants one global scale for the gate and up projections.
    global_scale = _NVFP4_RANGE / (6 * std)
    packed, scales = nvfp4.quantize(matrix, global_scale)
    return {
        "weight_packed": packed,
        "weight_scale": scales,
        "weight_global_scale": torch.tensor([global_scale]),
        "input_global_scale": torch.tensor([_NVFP4_RANGE / _LARGEST_ACTIVATION]),
    }


def rounded_to_nvfp4(matrix: Tensor, std: float) -> dict[str, Tensor]:
    """The values of `compressed_nvfp4`, unquantised."""
    stored = compressed_nvfp4(matrix, std)
    values = nvfp4.dequantize(stored["weight_packed"], stored["weight_scale"])
    return plain(values / stored["weight_global_scale"], std)


def modelopt_nvfp4(matrix: Tensor, std: float) -> dict[str, Tensor]:
    """Its global scales are the reciprocals of compressed-tensors'."""
    stored = compressed_nvfp4(matrix, std)
    return {
        "weight": stored["weight_packed"],
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": 1 / stored["weight_global_scale"][0],
        "input_scale": 1 / stored["input_global_scale"][0],
    }


def int4(matrix: Tensor, std: float, largest: int = 7) -> dict[str, Tensor]:
    groups = matrix.unflatten(1, (-1, _INT4_GROUP))
    scales = (groups.abs().amax(dim=2) / largest).bfloat16()
    codes = (groups / scales.unsqueeze(2)).round().clamp(-8, 7).flatten(1) + 8
    shape = torch.tensor(matrix.shape)
    return {"weight_packed": marlin.pack(codes), "weight_scale": scales, "weight_shape": shape}


def int4_to_minus_8(matrix: Tensor, std: float) -> dict[str, Tensor]:
    """Humming stores INT4 otherwise once any weight is -8."""
    return int4(matrix, std, largest=8)


def mxfp4(matrix: Tensor, std: float) -> dict[str, Tensor]:
    groups = matrix.unflatten(1, (-1, _MX_GROUP))
    scales = (groups.abs().amax(dim=2) / nvfp4.E2M1_MAX).log2().ceil().exp2()
    return {
        "weight_packed": nvfp4.pack((groups / scales.unsqueeze(2)).flatten(1)),
        "weight_scale": scales.to(torch.float8_e8m0fnu).view(torch.uint8),
    }


def fp8_by_block(matrix: Tensor, std: float) -> dict[str, Tensor]:
    """Each block has a range of its own, so that a scale in the wrong place shows."""
    blocks = matrix.unflatten(1, (-1, _FP8_BLOCK)).unflatten(0, (-1, _FP8_BLOCK))
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / nvfp4.FP8_MAX
    scales *= 1 + 3 * blocks[:, :1, :, :1].abs() / std
    weight = (blocks / scales).reshape(matrix.shape).to(nvfp4.FP8)
    return {"weight": weight, "weight_scale": scales[:, 0, :, 0]}


def fp8_by_row(matrix: Tensor, std: float) -> dict[str, Tensor]:
    scales = matrix.abs().amax(dim=1, keepdim=True) / nvfp4.FP8_MAX
    return {"weight": (matrix / scales).to(nvfp4.FP8), "weight_scale": scales}


def fp8_static(matrix: Tensor, std: float) -> dict[str, Tensor]:
    scale = 6 * std / nvfp4.FP8_MAX
    return {
        "weight": (matrix / scale).to(nvfp4.FP8),
        "weight_scale": torch.tensor([scale]),
        "input_scale": torch.tensor([_LARGEST_ACTIVATION / nvfp4.FP8_MAX]),
    }


_FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": nvfp4.BLOCK}
_FP8 = {"type": "float", "num_bits": 8}
_FP8_IN_GROUPS = {**_FP8, "strategy": "group", "group_size": _FP8_BLOCK, "dynamic": True}
_INT4 = {
    "format": "pack-quantized",
    "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": _INT4_GROUP},
}
_GROUPS: dict[Format, dict[str, Any]] = {
    compressed_nvfp4: {
        "format": "nvfp4-pack-quantized",
        "weights": {**_FP4, "dynamic": False},
        "input_activations": {**_FP4, "dynamic": "local"},
    },
    int4: _INT4,
    int4_to_minus_8: _INT4,
    mxfp4: {
        "format": "mxfp4-pack-quantized",
        "weights": {**_FP4, "strategy": "group", "group_size": _MX_GROUP},
        "input_activations": _FP8_IN_GROUPS,
    },
    fp8_by_block: {
        "format": "float-quantized",
        "weights": {**_FP8, "strategy": "block", "block_structure": [_FP8_BLOCK, _FP8_BLOCK]},
        "input_activations": _FP8_IN_GROUPS,
    },
    fp8_by_row: {
        "format": "float-quantized",
        "weights": {**_FP8, "strategy": "channel"},
        "input_activations": {**_FP8, "strategy": "token", "dynamic": True},
    },
    fp8_static: {
        "format": "float-quantized",
        "weights": {**_FP8, "strategy": "tensor"},
        "input_activations": {**_FP8, "strategy": "tensor"},
    },
}


def compressed_config(blocks: Mapping[str, Format]) -> dict[str, Any]:
    """One config group for each format. `blocks` has the paths of MLPs and of sets of experts."""
    groups = {
        form.__name__: group | {"targets": targets}
        for form, group in _GROUPS.items()
        if (targets := [rf"re:{path}\..*proj$" for path in blocks if blocks[path] is form])
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ["lm_head"],
    }
