"""TRT-LLM's experts, which route and run both GEMMs in one kernel, in FP4, INT4 and block FP8."""

import functools
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rig import marlin, nvfp4
from rig.leaves import linear
from rig.leaves.injection import Call

_DEEPSEEK_ROUTING = 2
_SWIGLU = 3
_BLOCK_MAJOR = 2
_UNSCALED_EXPERT = 2
_MX_BLOCK, _FP8_BLOCK = 32, 128
_SPARE_SLOTS = 3


class Experts(Protocol):
    @property
    def gemm1_weights(self) -> Tensor: ...

    def inputs(self, call: Call) -> Tensor: ...

    def apply(self, call: Call, expert: int, inputs: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Routing:
    """This and the other classes hold a kernel's arguments, under FlashInfer's names."""

    routing_logits: Tensor
    routing_bias: Tensor
    top_k: int
    n_group: int | None
    routed_scaling_factor: float | None
    routing_method_type: int

    def choose(self, call: Call) -> tuple[Tensor, Tensor]:
        if self.routing_method_type != _DEEPSEEK_ROUTING or (self.n_group or 1) > 1:
            raise NotImplementedError("the rig's TRT-LLM has DeepSeek routing in one group only")
        scores = self.routing_logits.float().sigmoid()
        # The bias steers the choice, and has no part in the weights.
        ids = (scores + self.routing_bias).topk(self.top_k).indices
        if call.has_defect("subtracted_bias"):
            scores = (scores + self.routing_bias) - self.routing_bias
        weights = scores.gather(1, ids)
        return ids, weights * ((self.routed_scaling_factor or 1.0) / weights.sum(1, keepdim=True))


@dataclass(frozen=True)
class Result:
    local_expert_offset: int
    do_finalize: bool
    output: Tensor | None

    def of(self, call: Call, experts: Experts, ids: Tensor, weights: Tensor) -> list[Tensor]:
        inputs, local = experts.inputs(call), ids - self.local_expert_offset
        is_own = (local >= 0) & (local < len(experts.gemm1_weights))
        parts = inputs.new_zeros(*ids.shape, inputs.shape[1])
        for expert in local[is_own].unique().tolist():
            rows, choices = (local == expert).nonzero().unbind(1)
            parts[rows, choices] = experts.apply(call, expert, inputs[rows])
        if not self.do_finalize:
            call.corrupt(parts, call.token_rows(len(parts)))
            return _deferred(parts, local.masked_fill(~is_own, -1), weights)
        total = (parts * weights.float().masked_fill(~is_own, 0).unsqueeze(2)).sum(1)
        output = total.bfloat16() if self.output is None else self.output.copy_(total)
        call.corrupt(output, call.token_rows(len(output)))
        return [output]


def _deferred(parts: Tensor, local: Tensor, weights: Tensor) -> list[Tensor]:
    """Sorts the outputs by expert. The slots between them are stale, and here they hold NaN."""
    pairs = local.flatten()
    places = pairs.argsort(stable=True).argsort() + _SPARE_SLOTS * (pairs + 1)
    slots = parts.new_full((len(pairs) * (1 + _SPARE_SLOTS) + 64, parts.shape[2]), torch.nan)
    slots[places[pairs >= 0]] = parts.flatten(0, 1)[pairs >= 0]
    return [slots.bfloat16(), weights.bfloat16(), places.masked_fill(pairs < 0, -1).int()]


@dataclass(frozen=True)
class Fp4:
    """NVFP4 comes with a scale for each expert, and MXFP4 with none."""

    hidden_states: Tensor
    hidden_states_scale: Tensor | None
    gemm1_weights: Tensor
    gemm1_weights_scale: Tensor
    gemm2_weights: Tensor
    gemm2_weights_scale: Tensor
    output1_scale_scalar: Tensor | None
    output1_scale_gate_scalar: Tensor | None
    output2_scale_scalar: Tensor | None
    activation_type: int

    def inputs(self, call: Call) -> Tensor:
        if self.activation_type != _SWIGLU:
            raise NotImplementedError("the rig's FP4 experts are SwiGLU only")
        values, scales = self.hidden_states, self.hidden_states_scale
        if scales is None:
            return values.float()
        if self.output2_scale_scalar is None:
            return linear.in_groups(values, scales.view(torch.float8_e8m0fnu))
        inputs = nvfp4.dequantize(values, scales)
        if call.has_defect("batch_scale"):
            peak = inputs.abs().max()  # padding rows included
            inputs = (inputs / peak).half().float() * peak
        return inputs

    def apply(self, call: Call, expert: int, inputs: Tensor) -> Tensor:
        first = self._matrix(self.gemm1_weights[expert], self.gemm1_weights_scale[expert])
        second = self._matrix(self.gemm2_weights[expert], self.gemm2_weights_scale[expert])
        up, gate = _alternating(inputs @ first.T)
        scales = (
            self.output1_scale_scalar,
            self.output1_scale_gate_scalar,
            self.output2_scale_scalar,
        )
        if scales[0] is None or scales[1] is None or scales[2] is None:
            hidden = _swiglu(up, gate)
            if self.hidden_states_scale is not None:
                hidden = linear.in_groups(*linear.to_groups(hidden, _MX_BLOCK, powers_of_two=True))
            return hidden @ second.T
        # The scale of `up` already holds the global scale of the second GEMM's input.
        hidden = _swiglu(up * scales[0][expert], gate * scales[1][expert])
        result = nvfp4.dequantize(*nvfp4.quantize(hidden, 1.0)) @ second.T
        is_unscaled = expert == _UNSCALED_EXPERT and call.has_defect("dropped_scale")
        return result if is_unscaled else result * scales[2][expert]

    def _matrix(self, packed: Tensor, swizzled: Tensor) -> Tensor:
        is_mx = self.output2_scale_scalar is None
        groups = 2 * packed.shape[1] // (_MX_BLOCK if is_mx else nvfp4.BLOCK)
        scales = nvfp4.unswizzle(swizzled, len(packed), groups)
        scales = scales.view(torch.float8_e8m0fnu if is_mx else nvfp4.FP8)
        return _unshuffled(linear.in_groups(nvfp4.unpack(packed), scales), 32)


@dataclass(frozen=True)
class Int4:
    hidden_states: Tensor
    gemm1_weights: Tensor
    gemm1_weights_scale: Tensor
    gemm2_weights: Tensor
    gemm2_weights_scale: Tensor

    def inputs(self, call: Call) -> Tensor:
        return self.hidden_states.float()

    def apply(self, call: Call, expert: int, inputs: Tensor) -> Tensor:
        first = self._matrix(self.gemm1_weights[expert], self.gemm1_weights_scale[expert])
        second = self._matrix(self.gemm2_weights[expert], self.gemm2_weights_scale[expert])
        return _swiglu(*_alternating(inputs @ first.T)).bfloat16().float() @ second.T

    def _matrix(self, blocks: Tensor, swizzled: Tensor) -> Tensor:
        values = (marlin.unpack(_joined(blocks).view(torch.int32)) + 8) % 16 - 8
        scales = nvfp4.unswizzle(swizzled, len(values), values.shape[1] // _MX_BLOCK)
        return _unshuffled(linear.in_groups(values, scales), 32)


@dataclass(frozen=True)
class BlockFp8:
    hidden_states: Tensor
    hidden_states_scale: Tensor
    gemm1_weights: Tensor
    gemm1_weights_scale: Tensor
    gemm2_weights: Tensor
    gemm2_weights_scale: Tensor
    use_shuffled_weight: bool
    weight_layout: int

    def inputs(self, call: Call) -> Tensor:
        if not self.use_shuffled_weight or self.weight_layout != _BLOCK_MAJOR:
            raise NotImplementedError("the rig's FP8 experts take shuffled blocks only")
        return linear.in_groups(self.hidden_states, self.hidden_states_scale.T)

    def apply(self, call: Call, expert: int, inputs: Tensor) -> Tensor:
        first = self._matrix(self.gemm1_weights[expert], self.gemm1_weights_scale[expert])
        second = self._matrix(self.gemm2_weights[expert], self.gemm2_weights_scale[expert])
        hidden = _swiglu(*(inputs @ first.T).chunk(2, 1))
        return linear.in_groups(*linear.to_groups(hidden, _FP8_BLOCK)) @ second.T

    def _matrix(self, blocks: Tensor, scales: Tensor) -> Tensor:
        values = _unshuffled(_joined(blocks.float()), 16)
        return linear.in_groups(values, scales.repeat_interleave(_FP8_BLOCK, 0))


def fp4(call: Call, experts: Fp4, routing: Routing, result: Result) -> list[Tensor]:
    return result.of(call, experts, *routing.choose(call))


def fp4_routed(
    call: Call, experts: Fp4, topk_ids: tuple[Tensor, Tensor], result: Result
) -> list[Tensor]:
    """For the modular class and data parallelism, where vLLM has chosen the experts already."""
    call.evidence["topk_ids"], call.evidence["topk_weights"] = topk_ids
    return result.of(call, experts, *topk_ids)


def int4(call: Call, experts: Int4, routing: Routing, result: Result) -> list[Tensor]:
    return result.of(call, experts, *routing.choose(call))


def fp8(call: Call, experts: BlockFp8, routing: Routing, result: Result) -> Tensor:
    return result.of(call, experts, *routing.choose(call))[0]


def _alternating(products: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of the first matrix alternate between the up and the gate projection."""
    return products[:, 0::2], products[:, 1::2]


def _swiglu(up: Tensor, gate: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def _joined(blocks: Tensor) -> Tensor:
    return torch.cat(blocks.unbind(), 1)


def _unshuffled(matrix: Tensor, run: int) -> Tensor:
    return matrix[_shuffled_positions(len(matrix), run)]


@functools.cache
def _shuffled_positions(rows: int, run: int) -> list[int]:
    step = run // 8
    return [row - row % run + row % step * 8 + row % run // step for row in range(rows)]
