"""The dense NVFP4 GEMM, and the FP8 quantisers that run before a GEMM."""

import torch
from torch import Tensor

from rig import nvfp4
from rig.leaves.injection import Call

_SMALLEST_FP8_SCALE = 1 / (nvfp4.FP8_MAX * 512)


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


def _values(packed: Tensor, swizzled_scales: Tensor) -> Tensor:
    blocks = packed.shape[1] * 2 // nvfp4.BLOCK
    return nvfp4.dequantize(packed, nvfp4.unswizzle(swizzled_scales, len(packed), blocks))
