"""Swaps the MoE kernels for stand-ins."""

from collections.abc import Collection
from typing import Any

import torch
from vllm.platforms import current_platform

from rig.inside import humming_kernels, linear_kernels
from rig.inside.binding import Binder, StandIn
from rig.inside.modules import patchable
from rig.inside.older import experts as older
from rig.inside.sites import watch_lookup
from rig.leaves import linear, moe, moe_nvfp4, moe_trtllm, routing

_LAYERS = "vllm.model_executor.layers"
_FLASHINFER = ("flashinfer", "flashinfer.fused_moe", "flashinfer.fp4_quantization")
# TRT-LLM's parameters that the stand-ins read from the shapes, or that only pick among kernels.
_HINTS = {"num_experts", "local_num_experts", "intermediate_size", "topk_group"}
_HINTS |= {"tune_max_num_tokens", "enable_pdl"}
_ROUTED = _HINTS | {"top_k", "n_group", "routing_method_type"}


def install(model_config: Any, binder: Binder) -> None:
    if model_config.is_moe:
        runner = older.runner_module() or patchable(f"{_LAYERS}.fused_moe.runner.moe_runner")
        watch_lookup(runner, "get_layer_from_name", True)
        _triton_experts(binder)
        if current_platform.is_cuda():
            _routers(binder)
        if model_config.quantization:
            _quantized_experts(binder)


def install_for_replay(binder: Binder) -> None:
    """The kernels of both GPUs that can be called with no engine."""
    binder.operator(torch.ops._moe_C.moe_align_block_size.default, "moe_sort", moe.sort_by_expert)
    _trtllm_nvfp4(binder)
    _trtllm_other_formats(binder)
    humming_kernels.install(binder)


def _quantized_experts(binder: Binder) -> None:
    _trtllm_nvfp4(binder)
    if not current_platform.is_cuda():
        older.choose_trtllm_nvfp4()
    if older.has_other_formats():
        _trtllm_other_formats(binder)
        _marlin_experts(binder)
        _fp8_experts(binder)
        linear_kernels.install(binder)
        if current_platform.is_device_capability(90):
            humming_kernels.install(binder)


def _routers(binder: Binder) -> None:
    ops = torch.ops._moe_C
    binder.operator(ops.grouped_topk.default, "routing", routing.grouped_top_k)
    binder.operator(ops.topk_softmax.default, "routing", routing.softmax_top_k)
    binder.operator(ops.topk_sigmoid.default, "routing", routing.sigmoid_top_k)


def _triton_experts(binder: Binder) -> None:
    # vLLM would prefer FlashInfer's unquantised experts, which have no stand-in.
    oracle = patchable(f"{_LAYERS}.fused_moe.oracle.unquantized")
    oracle._get_priority_backends = lambda config: [oracle.UnquantizedMoeBackend.TRITON]
    experts = older.triton_module() or patchable(f"{_LAYERS}.fused_moe.experts.triton_moe")
    experts.TritonExperts._supports_current_device = staticmethod(lambda: True)
    # The stand-in reads all these from the operands' dtypes and shapes.
    hints = ["compute_type", "use_fp8_w8a8", "per_channel_quant", "per_out_ch_quant"]
    experts.invoke_fused_moe_triton_kernel = binder.function(
        experts.invoke_fused_moe_triton_kernel, "moe_gemm", moe.grouped_gemm, hints
    )
    binder.operator(torch.ops._moe_C.moe_align_block_size.default, "moe_sort", moe.sort_by_expert)
    binder.operator(torch.ops._C.silu_and_mul.default, "moe_activation", moe.silu_and_mul)
    binder.operator(torch.ops._moe_C.moe_sum.default, "moe", moe.sum_choices)


def _fp8_experts(binder: Binder) -> None:
    """Only block FP8 runs on the kernel that vLLM would choose. Other FP8 runs on Triton's."""
    oracle = patchable(f"{_LAYERS}.fused_moe.oracle.fp8")
    preferred, triton = oracle._get_priority_backends, oracle.Fp8MoeBackend.TRITON

    def runnable(config: Any, weights: Any, inputs: Any) -> list[Any]:
        is_in_blocks = weights == oracle.kFp8Static128BlockSym
        order = preferred(config, weights, inputs)
        return sorted(order, key=lambda backend: not is_in_blocks and backend is not triton)

    oracle._get_priority_backends = runnable
    ops = torch.ops._C
    binder.operator(ops.static_scaled_fp8_quant.default, "fp8_quantize", linear.fp8_with_scale)
    binder.operator(
        ops.dynamic_per_token_scaled_fp8_quant.default, "fp8_quantize", linear.fp8_by_row
    )
    binder.operator(ops.silu_and_mul_per_block_quant.default, "moe_activation", moe.silu_to_fp8)


def _marlin_experts(binder: Binder) -> None:
    """What Blackwell runs for INT4, unless TRT-LLM's kernel is asked for."""
    experts = patchable(f"{_LAYERS}.fused_moe.experts.marlin_moe", as_cuda=True)
    experts.get_marlin_workspace = lambda device: None  # locks between the kernel's blocks
    ops = patchable("vllm._custom_ops")
    ops.moe_wna16_marlin_gemm = binder.function(
        ops.moe_wna16_marlin_gemm,
        "moe_gemm",
        moe.marlin_gemm,
        ["size_m", "size_n", "size_k", "use_fp32_reduce"],
    )
    binder.operator(torch.ops._C.gptq_marlin_repack.default, "marlin_repack", moe.marlin_repack)


def _trtllm_nvfp4(binder: Binder) -> None:
    binder.operator(torch.ops._C.scaled_fp4_quant.out, "fp4_quantize", moe_nvfp4.quantize_input)
    _in_flashinfer(
        binder, "nvfp4_block_scale_interleave", "fp4_swizzle", moe_nvfp4.interleave_scales
    )
    _in_flashinfer(binder, "trtllm_fp4_block_scale_moe", "moe", moe_trtllm.fp4, _HINTS)
    _in_flashinfer(
        binder, "trtllm_fp4_block_scale_routed_moe", "moe", moe_trtllm.fp4_routed, _ROUTED
    )


def _trtllm_other_formats(binder: Binder) -> None:
    _in_flashinfer(binder, "block_scale_interleave", "fp4_swizzle", moe_nvfp4.interleave_scales)
    _in_flashinfer(binder, "mxfp8_quantize", "fp8_quantize", linear.mxfp8, ["alignment", "backend"])
    _in_flashinfer(binder, "trtllm_mxint4_block_scale_moe", "moe", moe_trtllm.int4, _HINTS)
    _in_flashinfer(binder, "trtllm_fp8_block_scale_moe", "moe", moe_trtllm.fp8, _HINTS)
    hints = ["eps", "fp8_min", "fp8_max", "dummy_is_scale_transposed", "dummy_is_tma_aligned"]
    quantize = torch.ops._C.per_token_group_fp8_quant.default
    binder.operator(quantize, "fp8_quantize", linear.fp8_by_group, hints)
    loader = patchable(f"{_LAYERS}.quantization.utils.quant_utils")
    to_signed = loader.convert_packed_uint4b8_to_signed_int4_inplace
    loader.convert_packed_uint4b8_to_signed_int4_inplace = lambda words: to_signed(
        words.as_subclass(_OnGpu)
    )


class _OnGpu(torch.Tensor):
    """For plain PyTorch that insists on a GPU."""

    is_cuda = True


def _in_flashinfer(
    binder: Binder, name: str, leaf: str, stand_in: StandIn, ignore: Collection[str] = ()
) -> None:
    """Callers take a kernel from the top of the package, or from its module."""
    homes = [each for each in map(patchable, _FLASHINFER) if hasattr(each, name)]
    bound = binder.function(getattr(homes[0], name), leaf, stand_in, ignore)
    for home in homes:
        setattr(home, name, bound)
