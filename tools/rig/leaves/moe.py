"""The kernels under vLLM's Triton and Marlin experts: sort, GEMM, activation, GEMM, sum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rig import marlin
from rig.leaves import linear
from rig.leaves.injection import Call

# Faults land in the last kernel of the chain, but a witness needs the input of the first.
_chain_input: dict[str, Tensor] = {}


def sort_by_expert(
    call: Call,
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    maybe_expert_map: Tensor | None,
) -> None:
    """Groups the (token, choice) pairs into blocks that each belong to one expert."""
    choices = _local(topk_ids, maybe_expert_map).flatten()
    sorted_token_ids.fill_(len(choices))
    experts_ids.fill_(-1)
    block = 0
    for expert in range(num_experts):
        pairs = (choices == expert).nonzero().flatten()
        blocks = -(-len(pairs) // block_size)
        sorted_token_ids[block * block_size :][: len(pairs)] = pairs
        experts_ids[block : block + blocks] = expert
        block += blocks
    num_tokens_post_pad.fill_(block * block_size)


@dataclass(frozen=True)
class Pairs:
    """The (token, choice) pairs as the sort left them, under the GEMMs' common names."""

    sorted_token_ids: Tensor | None
    expert_ids: Tensor
    topk_weights: Tensor | None
    top_k: int

    def multiply(
        self,
        inputs: Tensor,
        matrix: Callable[[int], Tensor],
        output: Tensor,
        sorted_count: Tensor,
        block_size: int,
        weighted: bool,
    ) -> None:
        """`matrix` gives an expert's fp32 weights, as [inputs, outputs]."""
        pair_count = len(inputs) * self.top_k
        if self.sorted_token_ids is None:
            # Small batches skip the sort: `expert_ids` then has one entry for each pair.
            pairs, experts = torch.arange(pair_count), self.expert_ids
        else:
            pairs = self.sorted_token_ids[: int(sorted_count)].long()
            experts = self.expert_ids.repeat_interleave(block_size)[: len(pairs)]
        # Pairs that no expert takes, those of padding rows, come out as zero.
        products = torch.zeros(pair_count, output.shape[-1], dtype=torch.float32)
        for expert in experts[experts >= 0].unique().tolist():
            own = pairs[(experts == expert) & (pairs < pair_count)]
            products[own] = inputs[own // self.top_k].float() @ matrix(expert)
            if weighted and self.topk_weights is not None:
                products[own] *= self.topk_weights.flatten()[own].unsqueeze(1)
        if not weighted:
            _chain_input["hidden_states"] = inputs.clone()
        output.copy_(products.view(output.shape))


def grouped_gemm(
    call: Call,
    pairs: Pairs,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    A_scale: Tensor | None,
    B_scale: Tensor | None,
    num_tokens_post_padded: Tensor,
    mul_routed_weight: bool,
    config: dict[str, Any],
    block_shape: list[int] | None,
) -> None:
    """FP8 scales are one for a tensor, for each of its rows, or for each block."""

    def scaled(values: Tensor, scales: Tensor, rows: int) -> Tensor:
        by_row = scales.repeat_interleave(rows, 0) if block_shape else scales.reshape(-1, 1)
        return linear.in_groups(values, by_row)

    def matrix(expert: int) -> Tensor:
        rows = block_shape[0] if block_shape else 1
        return (
            B[expert].float() if B_scale is None else scaled(B[expert], B_scale[expert], rows)
        ).T

    inputs = A if A_scale is None else scaled(A, A_scale, 1)
    block_size = config["BLOCK_SIZE_M"]
    pairs.multiply(inputs, matrix, C, num_tokens_post_padded, block_size, mul_routed_weight)


def marlin_gemm(
    call: Call,
    pairs: Pairs,
    input: Tensor,
    output: Tensor,
    b_qweight: Tensor,
    b_scales: Tensor,
    num_tokens_past_padded: Tensor,
    moe_block_size: int,
    mul_topk_weights: bool,
    b_q_type: Any,
) -> Tensor:
    if str(b_q_type) != "uint4b8" or b_scales.shape[1] == 1:
        raise NotImplementedError("the rig's Marlin is symmetric INT4 in groups only")

    def matrix(expert: int) -> Tensor:
        values = marlin.from_tiles(b_qweight[expert]) - 8
        scales = marlin.plain_scales(b_scales[expert]).float()
        return values * scales.repeat_interleave(len(values) // len(scales), dim=0)

    pairs.multiply(input, matrix, output, num_tokens_past_padded, moe_block_size, mul_topk_weights)
    return output


def marlin_repack(
    call: Call, b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int
) -> Tensor:
    if num_bits != 4:
        raise NotImplementedError("the rig's Marlin is 4-bit only")
    return marlin.to_tiles(marlin.unpack(b_q_weight.T).view(size_n, size_k).T)


def silu_and_mul(call: Call, result: Tensor, input: Tensor) -> None:
    gate, up = input.float().chunk(2, dim=-1)
    result.copy_(torch.nn.functional.silu(gate) * up)


def silu_to_fp8(call: Call, out: Tensor, input: Tensor, scales: Tensor, group_size: int) -> None:
    gate, up = input.float().chunk(2, dim=-1)
    linear.fp8_by_group(call, torch.nn.functional.silu(gate) * up, out, scales, group_size, False)


def sum_choices(
    call: Call, input: Tensor, output: Tensor, topk_ids: Tensor | None, expert_map: Tensor | None
) -> None:
    if topk_ids is not None:
        input = input.masked_fill(_local(topk_ids, expert_map).unsqueeze(2) < 0, 0)
    output.copy_(input.float().sum(dim=1))
    call.evidence.update(_chain_input)
    call.corrupt(output, call.token_rows(len(output)))


def _local(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """-1 for padding, and for an expert of another rank."""
    return ids if expert_map is None else expert_map[ids.long()].masked_fill(ids < 0, -1)
