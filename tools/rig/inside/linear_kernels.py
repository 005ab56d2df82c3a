"""Swaps CUTLASS's dense NVFP4 GEMM for a stand-in."""

import torch
from vllm.platforms import current_platform

from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.leaves import linear, moe_nvfp4

_KERNELS = "vllm.model_executor.kernels.linear"


def install(binder: Binder) -> None:
    cutlass = patchable(f"{_KERNELS}.nvfp4.cutlass")
    cutlass.cutlass_fp4_supported = lambda: True
    candidates = patchable(_KERNELS)._POSSIBLE_NVFP4_KERNELS
    candidates[current_platform._enum] = [cutlass.CutlassNvFp4LinearKernel]
    # vLLM's swizzle of the scales ends with this call.
    patchable("torch").Tensor.cuda = lambda tensor: tensor
    binder.operator(torch.ops._C.cutlass_scaled_fp4_mm.default, "fp4_gemm", linear.nvfp4_gemm)
    # A compiler pass fuses an MLP's activation with the next quantiser.
    fused = torch.ops._C.silu_and_mul_nvfp4_quant.default
    binder.operator(fused, "fp4_activation", moe_nvfp4.activate_and_quantize)
