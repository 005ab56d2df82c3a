"""The kernels that quantise an input to NVFP4, and that lay out block scales."""

import torch
from torch import Tensor

from rig import nvfp4
from rig.leaves.injection import Call


def quantize_input(
    call: Call,
    input: Tensor,
    input_scale: Tensor,
    is_sf_swizzled_layout: bool,
    output: Tensor,
    output_scale: Tensor,
) -> None:
    packed, scales = nvfp4.quantize(input, float(input_scale.flatten()[0]))
    output.copy_(packed)
    scale_bytes = nvfp4.swizzle(scales) if is_sf_swizzled_layout else scales.view(torch.uint8)
    output_scale.view(torch.uint8).view(-1).copy_(scale_bytes.flatten())


def quantize_in_flashinfer(
    call: Call, input: Tensor, global_scale: Tensor, is_sf_swizzled_layout: bool
) -> tuple[Tensor, Tensor]:
    if is_sf_swizzled_layout or global_scale.shape != (1,):
        raise NotImplementedError("the rig's fp4_quantize takes one scale, and does not swizzle")
    packed, scales = nvfp4.quantize(input, float(global_scale))
    return packed, scales.view(torch.uint8)


def activate_and_quantize(
    call: Call,
    result: Tensor,
    result_block_scale: Tensor,
    input: Tensor,
    input_global_scale: Tensor,
) -> None:
    gate, up = input.float().chunk(2, -1)
    activated = (torch.nn.functional.silu(gate) * up).to(input.dtype)
    quantize_input(call, activated, input_global_scale, True, result, result_block_scale)


def interleave_scales(call: Call, unswizzled_sf: Tensor) -> Tensor:
    return nvfp4.swizzle(unswizzled_sf)
