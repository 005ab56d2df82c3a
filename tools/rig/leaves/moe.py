"""The kernels under vLLM's unquantised Triton experts: sort, GEMM, activation, GEMM, sum."""

from typing import Any

import torch
from torch import Tensor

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
) -> None:
    """Groups the (token, choice) pairs into blocks that each belong to one expert."""
    choices = topk_ids.flatten()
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


def grouped_gemm(
    call: Call,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    topk_weights: Tensor | None,
    sorted_token_ids: Tensor | None,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    mul_routed_weight: bool,
    top_k: int,
    config: dict[str, Any],
) -> None:
    pair_count = len(A) * top_k
    if sorted_token_ids is None:
        # Small batches skip the sort: `expert_ids` then has one entry for each pair.
        pairs, experts = torch.arange(pair_count), expert_ids
    else:
        pairs = sorted_token_ids[: int(num_tokens_post_padded)].long()
        experts = expert_ids.repeat_interleave(config["BLOCK_SIZE_M"])[: len(pairs)]
    # Pairs that no expert takes, those of padding rows, come out as zero.
    products = torch.zeros(pair_count, C.shape[-1], dtype=torch.float32)
    for expert in experts[experts >= 0].unique().tolist():
        own = pairs[(experts == expert) & (pairs < pair_count)]
        products[own] = A[own // top_k].float() @ B[expert].float().T
        if mul_routed_weight and topk_weights is not None:
            products[own] *= topk_weights.flatten()[own].unsqueeze(1)
    if not mul_routed_weight:
        _chain_input["hidden_states"] = A.clone()
    C.copy_(products.view(C.shape))


def silu_and_mul(call: Call, result: Tensor, input: Tensor) -> None:
    gate, up = input.float().chunk(2, dim=-1)
    result.copy_(torch.nn.functional.silu(gate) * up)


def sum_choices(call: Call, input: Tensor, output: Tensor) -> None:
    output.copy_(input.float().sum(dim=1))
    call.evidence.update(_chain_input)
    call.corrupt(output, call.token_rows(len(output)))
