"""Importing this has TRT-LLM's FP4 experts leave their sum to the model, in the smallest batches.

Kimi-K3 and DeepSeek-V4.1 do that, but only on several ranks and with fused kernels for the sum.
"""

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.runner import moe_runner

MOST_ROWS = 4


def _forward_and_sum(*arguments):
    shared, routed = moe_runner._moe_forward_shared(*arguments)
    if isinstance(routed, torch.Tensor):
        return shared, routed
    parts = routed.gemm2_permuted[routed.expanded_idx_to_permuted_idx.long()]
    return shared, (parts * routed.expert_weights[..., None]).sum(1)


FusedMoEConfig.should_defer_moe_finalize = lambda config, rows: 0 < rows <= MOST_ROWS
moe_runner.MoERunner._select_forward = lambda runner: _forward_and_sum


class Extension:
    """What `worker_extension_cls` names, to have a worker import this module."""
