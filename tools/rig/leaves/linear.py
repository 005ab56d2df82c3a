"""The dense NVFP4 GEMM, and the FP8 quantisers that run before a GEMM."""

import torch
from torch import Tensor

from rig import nvfp4
from rig.leaves.injection import Call

_SMALLEST_FP8_SCALE = 1 / (nvfp4.FP8_MAX * 512)
_SMALLEST_GROUP_PEAK = 1e-10
_MX_BLOCK = 32


def nvfp4_gemm(
    call: Call,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    alpha: Tensor,
) -> None:
    out.copy_(_values(a, block_scale_a) @ _values(b, block_scale_b).T * alpha)


def fp8_with_scale(call: Call, result: Tensor, input: Tensor, scale: Tensor) -> None:
    result.copy_((input.float() / scale).clamp(-nvfp4.FP8_MAX, nvfp4.FP8_MAX))


def fp8_by_row(call: Call, result: Tensor, input: Tensor, scale: Tensor) -> None:
    peaks = input.float().abs().amax(dim=-1, keepdim=True)
    scale.copy_(torch.clamp(peaks / nvfp4.FP8_MAX, min=_SMALLEST_FP8_SCALE))
    fp8_with_scale(call, result, input, scale)


def fp8_by_group(
    call: Call,
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    scale_ue8m0: bool,
) -> None:
    values, scales = to_groups(input, group_size, powers_of_two=scale_ue8m0)
    output_q.copy_(values)
    output_s.copy_(scales)


def mxfp8(call: Call, input: Tensor, is_sf_swizzled_layout: bool) -> tuple[Tensor, Tensor]:
    if is_sf_swizzled_layout:
        raise NotImplementedError("the rig's MXFP8 scales are not swizzled")
    values, scales = to_groups(input, _MX_BLOCK, powers_of_two=True)
    return values, scales.to(torch.float8_e8m0fnu).view(torch.uint8).flatten()


def to_groups(values: Tensor, size: int, powers_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """FP8 values, and a float32 scale for each `size` of a row's."""
    groups = values.float().unflatten(-1, (-1, size))
    scales = groups.abs().amax(dim=-1).clamp(min=_SMALLEST_GROUP_PEAK) / nvfp4.FP8_MAX
    scales = scales.log2().ceil().exp2() if powers_of_two else scales
    return (groups / scales.unsqueeze(-1)).flatten(-2).to(nvfp4.FP8), scales


def in_groups(values: Tensor, scales: Tensor) -> Tensor:
    """Multiplies each group of a row's values by its scale."""
    return values.float() * scales.float().repeat_interleave(values.shape[1] // scales.shape[1], 1)


def _values(packed: Tensor, swizzled_scales: Tensor) -> Tensor:
    blocks = packed.shape[1] * 2 // nvfp4.BLOCK
    return nvfp4.dequantize(packed, nvfp4.unswizzle(swizzled_scales, len(packed), blocks))
