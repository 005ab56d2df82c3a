"""Humming's kernels for 4-bit experts on Hopper: its loader's, its GEMM and its activation."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rig import marlin, nvfp4
from rig.humming import Order
from rig.leaves import linear, moe
from rig.leaves.injection import Call

_CODES = torch.arange(16)
_VALUES = {
    "uint4": _CODES - 8.0,
    "float4e0m3": (_CODES % 8) * (1.0 - _CODES // 8 * 2),
    "float4e2m1": nvfp4.VALUES,
}


def convert(
    call: Call, inputs: Tensor, source_dtype_str: str, target_dtype_str: str, check_only: bool
) -> Tensor:
    """Rewrites INT4 as a sign and a magnitude, or says whether that can be done."""
    if (source_dtype_str, target_dtype_str) != ("uint4", "float4e0m3"):
        raise NotImplementedError("the rig's Humming converts INT4 only")
    values = marlin.unpack(inputs) - 8
    return values.min() > -8 if check_only else marlin.pack(values.abs() + 8 * (values < 0))


def repack(
    call: Call, inputs: Tensor, order: Order, weight_bits: int, is_weight_packed: bool
) -> Tensor:
    if weight_bits != 4 or not is_weight_packed:
        raise NotImplementedError("the rig's Humming is 4-bit only")
    return order.repack(inputs)


def unpack(call: Call, inputs: Tensor, num_bits: int, dtype: torch.dtype) -> Tensor:
    if num_bits != 4:
        raise NotImplementedError("the rig's Humming is 4-bit only")
    return marlin.unpack(inputs).to(dtype)


def narrow_scales(call: Call, inputs: Tensor, delta_scale_offsets: Tensor) -> Tensor:
    """The real kernel rounds the groups whose scale was too small for the tensor's range."""
    if delta_scale_offsets.any():
        raise NotImplementedError("the rig's MXFP4 scales must lie within Humming's range")
    return inputs


@dataclass(frozen=True)
class Weights:
    layer_config: str
    weight: Tensor
    weight_scale: Tensor
    weight_scale_2: Tensor | None
    bias: Tensor | None

    def matrix(self, expert: int) -> Tensor:
        """One expert's fp32 weights as `[inputs, outputs]`, without the padding."""
        layer = json.loads(self.layer_config)
        outputs, inputs, is_fused = (
            layer["shape_n"],
            layer["shape_k"],
            layer["use_fused_e8m0_scale"],
        )
        order = Order(8, 2, layer["use_packed_k_layout"]) if is_fused else Order(16, 3, False)
        values = _VALUES[layer["b_dtype"]][order.codes(self.weight[expert], outputs)].T
        scales = self.weight_scale[expert]
        scales = scales.view(torch.uint8).float().exp2() if is_fused else scales.float()
        values = values * marlin.plain_scales(scales).repeat_interleave(inputs // len(scales), 0)
        if self.weight_scale_2 is not None:
            values = values * self.weight_scale_2[expert].reshape(())  # one for the whole matrix
        return values[: inputs - layer["pad_shape_k"], : outputs - layer["pad_shape_n"]]


def gemm(
    call: Call,
    weights: Weights,
    inputs: Tensor,
    input_scale: Tensor | None,
    outputs: Tensor,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_padded: Tensor,
    top_k: int,
    valid_shape_m: int,
    tuning_config: str,
) -> Tensor:
    """The size of the sort's blocks is that of the kernel which the tuning picks."""
    if weights.bias is not None:
        raise NotImplementedError("the rig's Humming has no biases")
    tuning = json.loads(tuning_config)
    block = next(
        each["block_shape"][0] for low, high, each in tuning if low < valid_shape_m <= high
    )
    values = inputs if input_scale is None else linear.in_groups(inputs, input_scale)
    pairs = moe.Pairs(sorted_ids, expert_ids, None, top_k)
    pairs.multiply(values, weights.matrix, outputs, num_tokens_padded, block, weighted=top_k == 1)
    return outputs


def activate(
    call: Call,
    inputs: Tensor,
    outputs: Tensor | None,
    activation_impl: str,
    quant_mode: str,
    quant_group_size: int | None,
) -> tuple[Tensor, Tensor | None, None]:
    """The activation arrives as C++, so only vLLM's text for SiLU is understood."""
    if activation_impl != _silu_text() or quant_mode not in ("none", "dynamic_group"):
        raise NotImplementedError("the rig's Humming has SiLU only, and FP8 only in groups")
    gate, up = inputs.float().chunk(2, -1)
    values, scales = (torch.nn.functional.silu(gate) * up).to(inputs.dtype), None
    if quant_group_size:
        values, scales = linear.to_groups(values, quant_group_size)
    return values if outputs is None else outputs.copy_(values), scales, None


def weighted_sum(real: Any) -> Any:
    """Lets vLLM's own Triton kernel, which ends the chain, take faults."""

    def stand_in(
        call: Call,
        inputs: Tensor,
        topk_weights: Tensor,
        outputs: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
    ) -> Tensor:
        real(inputs, topk_weights, outputs, topk_ids, expert_map)
        call.corrupt(outputs, call.token_rows(len(outputs)))
        return outputs

    return stand_in


def _silu_text() -> str:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.quantization.utils.humming import activation

    return activation.get_humming_activation(MoEActivation.SILU)["activation_impl"]
