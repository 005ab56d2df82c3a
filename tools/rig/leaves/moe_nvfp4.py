"""TRT-LLM's NVFP4 experts, which route and run both GEMMs in one kernel, and their helpers."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from rig import nvfp4
from rig.leaves.injection import Call

_DEEPSEEK_ROUTING = 2
_SWIGLU = 3
_SHUFFLE_BLOCK = 32
_UNSCALED_EXPERT = 2


@dataclass(frozen=True)
class Experts:
    """The arguments that both entry points share, under FlashInfer's names."""

    hidden_states: Tensor
    hidden_states_scale: Tensor
    gemm1_weights: Tensor
    gemm1_weights_scale: Tensor
    gemm2_weights: Tensor
    gemm2_weights_scale: Tensor
    output1_scale_scalar: Tensor
    output1_scale_gate_scalar: Tensor
    output2_scale_scalar: Tensor
    local_expert_offset: int
    activation_type: int
    output: Tensor | None

    def run(self, call: Call, expert_ids: Tensor, routing_weights: Tensor) -> list[Tensor]:
        if self.activation_type != _SWIGLU:
            raise NotImplementedError("the rig's NVFP4 experts are SwiGLU only")
        inputs = nvfp4.dequantize(self.hidden_states, self.hidden_states_scale)
        if call.has_defect("batch_scale"):
            peak = inputs.abs().max()  # padding rows included
            inputs = (inputs / peak).half().float() * peak
        total = torch.zeros_like(inputs)
        for expert in range(len(self.gemm1_weights)):
            rows, choices = (expert_ids == self.local_expert_offset + expert).nonzero().unbind(1)
            if len(rows):
                weights = routing_weights[rows, choices].float().unsqueeze(1)
                if expert == _UNSCALED_EXPERT and call.has_defect("dropped_scale"):
                    weights = weights / self.output2_scale_scalar[expert]
                total[rows] += self._apply(expert, inputs[rows]) * weights
        output = total.bfloat16() if self.output is None else self.output.copy_(total)
        call.corrupt(output, call.token_rows(len(output)))
        return [output]

    def _apply(self, expert: int, inputs: Tensor) -> Tensor:
        first = inputs @ _matrix(self.gemm1_weights[expert], self.gemm1_weights_scale[expert]).T
        # The rows of the first matrix alternate between the up and the gate projection.
        up = first[:, 0::2] * self.output1_scale_scalar[expert]
        gate = first[:, 1::2] * self.output1_scale_gate_scalar[expert]
        # The scale of `up` already holds the global scale of the second GEMM's input.
        hidden = nvfp4.dequantize(*nvfp4.quantize(torch.nn.functional.silu(gate) * up, 1.0))
        second = hidden @ _matrix(self.gemm2_weights[expert], self.gemm2_weights_scale[expert]).T
        return second * self.output2_scale_scalar[expert]


def route_and_run(
    call: Call,
    experts: Experts,
    routing_logits: Tensor,
    routing_bias: Tensor,
    top_k: int,
    n_group: int | None,
    routed_scaling_factor: float | None,
    routing_method_type: int,
) -> list[Tensor]:
    if routing_method_type != _DEEPSEEK_ROUTING or (n_group or 1) > 1:
        raise NotImplementedError("the rig's NVFP4 experts have DeepSeek routing in one group only")
    scores = routing_logits.float().sigmoid()
    # The bias steers the choice, and has no part in the weights.
    expert_ids = (scores + routing_bias).topk(top_k).indices
    if call.has_defect("subtracted_bias"):
        scores = (scores + routing_bias) - routing_bias
    weights = scores.gather(1, expert_ids)
    weights *= (routed_scaling_factor or 1.0) / weights.sum(dim=1, keepdim=True)
    return experts.run(call, expert_ids, weights)


def run_routed(call: Call, experts: Experts, topk_ids: tuple[Tensor, Tensor]) -> list[Tensor]:
    """For the modular class and data parallelism, where vLLM has chosen the experts already."""
    call.evidence["topk_ids"], call.evidence["topk_weights"] = topk_ids
    return experts.run(call, *topk_ids)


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


def _matrix(packed: Tensor, swizzled_scales: Tensor) -> Tensor:
    """One expert's weights in fp32, with TRT-LLM's shuffle of the rows undone."""
    rows, columns = len(packed), packed.shape[1] * 2
    scales = nvfp4.unswizzle(swizzled_scales, rows, columns // nvfp4.BLOCK)
    return nvfp4.dequantize(packed, scales)[_shuffled_positions(rows)]


@functools.cache
def _shuffled_positions(rows: int) -> list[int]:
    return [
        row - row % _SHUFFLE_BLOCK + row % 4 * 8 + row % _SHUFFLE_BLOCK // 4 for row in range(rows)
    ]
