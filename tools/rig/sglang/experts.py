"""Stand-ins for the Triton and Marlin kernels of the experts, and the real kt-kernel."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rig import graphs, marlin
from rig.leaves.injection import Call, Injector
from rig.sglang import device, steps
from rig.sglang.patches import nothing, on_import, replace

_TRITON = (
    "sglang.kernels.ops.moe.fused_moe_triton_kernels",
    "sglang.srt.layers.moe.fused_moe_triton.fused_moe_triton_kernels",
)
_MARLIN = ("sglang.kernels.ops.moe.moe_wna16_marlin", "sglang.jit_kernel.moe_wna16_marlin")
_INT4 = "sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16_moe"


def install(injector: Injector) -> dict[str, Callable[..., Any]]:
    """Returns the stand-ins for the kernels that SGLang finds by name."""

    def launch_gemm(*given: Any, **options: Any) -> None:
        a, b, bias, out, a_scale, b_scale, _, weights, ids, _, _, _, is_weighted, copies = given[
            :14
        ]
        assert all(each is None for each in (bias, a_scale, b_scale))
        assert not any(map(options.get, ("c_sorted", "fuse_swiglu", "fuse_sum_all_reduce")))
        multiply(a, b, None, out, weights if is_weighted else None, ids, copies)

    def marlin_gemm(*given: Any, top_k: int, mul_topk_weights: bool, **_: Any) -> Any:
        a, out, b, _bias, scales, *_unused, ids, _experts, _count, weights = given
        multiply(a, b, scales, out, weights if mul_topk_weights else None, ids, top_k)
        return out

    def multiply(*operands: Any) -> None:
        if operands[-1] == 1:  # the second GEMM, which has a row for each choice
            steps.leaf(injector, "moe", _last_gemm, *operands)
        else:
            graphs.launch("leaf::expert_gemm", _gemm, *operands)

    def leave_unsorted(ids: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        return ids, ids, ids

    for module in _TRITON:
        replace(module, invoke_fused_moe_kernel=launch_gemm)
    for module in _MARLIN:
        replace(module, moe_wna16_marlin_gemm=marlin_gemm)
    replace("sglang.srt.layers.moe.fused_moe_triton", moe_align_block_size=leave_unsorted)
    replace("sglang.kernels.ops.moe.moe_align_single_token", moe_align_single_token=leave_unsorted)
    replace(_INT4, gptq_marlin_moe_repack=_repack)

    @on_import("flashinfer")
    def _(_: Any) -> None:
        module: Any = importlib.import_module("flashinfer.fused_moe")
        module.fused_topk_deepseek = graphs.as_kernel("leaf::route", _route)

    @on_import("kt_kernel")
    def _(module: Any) -> None:
        _follow_cpu_experts(module, injector)

    return {
        "moe_align_block_size": nothing,  # the GEMM reads the routing itself
        "gptq_marlin_repack": lambda one, _, out, *sizes: out.copy_(
            _repack(one[None], _, *sizes)[0]
        ),
        "topk_sigmoid": _route_by_sigmoid,
        "moe_sum_reduce": lambda x, out, scale: out.copy_(x.float().sum(1) * scale),
    }


def _route(
    logits: Tensor,
    bias: Tensor,
    groups: int,
    _kept: int,
    _count: int,
    scale: float,
    weights: Tensor,
    ids: Tensor,
    *__: Any,
) -> None:
    assert groups == 1
    _route_by_sigmoid(weights, ids, logits, True, bias)
    weights.mul_(scale)


def _route_by_sigmoid(
    weights: Tensor, ids: Tensor, logits: Tensor, renormalize: bool, bias: Tensor
) -> None:
    scores = logits.sigmoid()
    chosen = (scores + bias).topk(ids.shape[1]).indices
    ids.copy_(chosen)
    weights.copy_(scores.gather(1, chosen))
    if renormalize:
        weights.div_(weights.sum(1, keepdim=True))


def _repack(packed: Tensor, _: Tensor, inputs: int, outputs: int, bits: int) -> Tensor:
    assert bits == 4
    codes = (marlin.unpack(each.T).view(outputs, inputs).T for each in packed)
    return torch.stack([marlin.to_tiles(each) for each in codes])


def _gemm(
    a: Tensor,
    b: Tensor,
    scales: Tensor | None,
    out: Tensor,
    weights: Tensor | None,
    ids: Tensor,
    copies: int,
) -> Tensor:
    """With `scales`, the weights are INT4 in Marlin's tiles. Returns a row for each choice."""

    def matrix(expert: int) -> Tensor:
        if scales is None:
            return b[expert].float().T
        values, groups = marlin.from_tiles(b[expert]) - 8, marlin.plain_scales(scales[expert])
        return values * groups.float().repeat_interleave(len(values) // len(groups), 0)

    choices, width = ids.flatten(), b.shape[1] if scales is None else scales.shape[2]
    rows = a.float().repeat_interleave(copies, 0)[: len(choices)]
    result = torch.zeros(len(choices), width)
    for expert in choices[choices >= 0].unique().tolist():
        result[choices == expert] = rows[choices == expert] @ matrix(expert)
    if weights is not None:
        result *= weights.reshape(-1, 1)
    return out.view(-1, width)[: len(choices)].copy_(result)


def _last_gemm(call: Call, *operands: Any) -> None:
    rows = len(operands[-2])
    call.corrupt(_gemm(*operands).view(rows, -1), call.token_rows(rows))


def _follow_cpu_experts(module: Any, injector: Injector) -> None:
    """On a GPU, each of the two calls is a host node of the graph."""
    base = module.experts_base.BaseMoEWrapper
    submit, wait = map(device.on_cpu, (base.submit_forward, base.sync_forward))

    def collect(call: Call, *given: Any) -> Tensor:
        output: Tensor = wait(*given)
        call.corrupt(output, call.token_rows(len(output)))
        return output

    base.submit_forward = graphs.as_kernel("kt::submit", submit)
    base.sync_forward = lambda *given: steps.leaf(injector, "cpu_experts", collect, *given)

    # Its AVX2 kernel goes on reading the weights that its loader then deletes.
    module.utils.amx.NativeMoEWrapper.__delattr__ = nothing

    # After a prefill on the GPU, the fork makes parameters of integers that would need gradients.
    torch.nn.Parameter.__new__.__defaults__ = None, False

    # SGLang 1.0.1 gives a count where this kt-kernel needs a mask. The fork gives the mask.
    build = module.KTMoEWrapper.__new__

    def with_a_mask(kind: type, **options: Any) -> Any:
        if "gpu_experts_mask" not in options:
            numbers = torch.arange(options["num_experts"], device="cpu")
            options["gpu_experts_mask"] = numbers < options.pop("num_gpu_experts")
        return build(kind, **options)

    module.KTMoEWrapper.__new__ = staticmethod(with_a_mask)
