"""Swaps the MoE kernels for stand-ins."""

from typing import Any

import torch
from vllm.platforms import current_platform

from rig.inside import linear_kernels
from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.inside.older import experts as older
from rig.inside.sites import watch_lookup
from rig.leaves import linear, moe, moe_nvfp4, routing

_LAYERS = "vllm.model_executor.layers"


def install(model_config: Any, binder: Binder) -> None:
    if model_config.is_moe:
        runner = older.runner_module() or patchable(f"{_LAYERS}.fused_moe.runner.moe_runner")
        watch_lookup(runner, "get_layer_from_name", True)
        _triton_experts(binder)
        if current_platform.is_cuda():
            _routers(binder)
        if model_config.quantization:
            _nvfp4_experts(binder)
        if model_config.quantization and older.has_other_formats():
            _marlin_experts(binder)
            _fp8_experts(binder)
            linear_kernels.install(binder)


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
    oracle = patchable(f"{_LAYERS}.fused_moe.oracle.fp8")
    backends = oracle.Fp8MoeBackend
    # The oracle strikes out DeepGEMM and CUTLASS by name, so it needs the rest of its list too.
    oracle._get_priority_backends = lambda *_: sorted(
        backends, key=lambda backend: backend is not backends.TRITON
    )
    ops = torch.ops._C
    binder.operator(ops.static_scaled_fp8_quant.default, "fp8_quantize", linear.fp8_with_scale)
    binder.operator(
        ops.dynamic_per_token_scaled_fp8_quant.default, "fp8_quantize", linear.fp8_by_row
    )


def _marlin_experts(binder: Binder) -> None:
    """What Blackwell runs for INT4. On Hopper, vLLM would prefer Humming's kernel."""
    oracle = patchable(f"{_LAYERS}.fused_moe.oracle.int_wna16")
    oracle._get_priority_backends = lambda: [oracle.WNA16MoEBackend.MARLIN]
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


def _nvfp4_experts(binder: Binder) -> None:
    experts = patchable(f"{_LAYERS}.fused_moe.experts.trtllm_nvfp4_moe", as_cuda=True)
    # On Hopper, vLLM would fall back on Humming's kernel.
    experts.TrtLlmNvFp4ExpertsBase._supports_current_device = staticmethod(lambda: True)
    older.accept_any_width(experts.TrtLlmNvFp4ExpertsBase)
    binder.operator(torch.ops._C.scaled_fp4_quant.out, "fp4_quantize", moe_nvfp4.quantize_input)

    flashinfer, fused = patchable("flashinfer"), patchable("flashinfer.fused_moe")
    flashinfer.nvfp4_block_scale_interleave = binder.function(
        flashinfer.nvfp4_block_scale_interleave, "fp4_swizzle", moe_nvfp4.interleave_scales
    )
    hints = ["num_experts", "local_num_experts", "intermediate_size", "tune_max_num_tokens"]
    fused.trtllm_fp4_block_scale_moe = binder.function(
        fused.trtllm_fp4_block_scale_moe, "moe", moe_nvfp4.route_and_run, [*hints, "topk_group"]
    )
    fused.trtllm_fp4_block_scale_routed_moe = binder.function(
        fused.trtllm_fp4_block_scale_routed_moe,
        "moe",
        moe_nvfp4.run_routed,
        [*hints, "top_k", "n_group", "topk_group", "routing_method_type"],
    )
