"""An MoE layer with no engine: vLLM's attribute names, under nanprobe's real seam and tracer."""

import enum
import math
from types import SimpleNamespace

import torch
from torch import nn

from nanprobe.engines.vllm.sites.moe import Watcher

WIDTH, EXPERTS = 32, 16
Names = enum.Enum("Names", "SILU DeepSeekV3 TRITON SOMETHING_NEW")


class GroupedTopKRouter:
    pass


class Experts(nn.Module):
    def __init__(self, backend, width):
        super().__init__()
        self.w13_weight = nn.Parameter(torch.ones(EXPERTS, width, WIDTH), requires_grad=False)
        self.w2_weight = nn.Parameter(torch.ones(EXPERTS, WIDTH, width), requires_grad=False)
        self.quant_method = SimpleNamespace(
            moe_quant_config=None,
            unquantized_backend=backend,
            moe_kernel=SimpleNamespace(fused_experts=SimpleNamespace()),
        )
        self.global_num_experts = self.local_num_experts = EXPERTS
        self.expert_map_manager = SimpleNamespace(expert_map=None)
        self.activation, self.scoring_func, self.top_k = Names.SILU, "sigmoid", 2
        self.swiglu_alpha, self.swiglu_beta, self.swiglu_limit = None, None, math.inf
        self.use_grouped_topk = self.apply_router_weight_on_input = False
        self.renormalize, self.routed_scaling_factor = True, 1.0
        self.e_score_correction_bias = torch.zeros(EXPERTS)


class Runner(nn.Module):
    """`kernel` makes the result from the input. Row n goes to experts n and n + 1."""

    def __init__(self, kernel, backend=Names.TRITON, width=8):
        super().__init__()
        self.kernel, self.routed_experts = kernel, Experts(backend, width)
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False).requires_grad_(False)
        first = torch.eye(EXPERTS, WIDTH)
        self.gate.weight.copy_(2 * first + first.roll(1, 0))
        self.router, self.shared_experts = GroupedTopKRouter(), None
        self.moe_config = SimpleNamespace(
            hidden_dim=WIDTH,
            intermediate_size_per_partition=width,
            moe_parallel_config=SimpleNamespace(enable_eplb=False),
            dp_size=1,
            is_sequence_parallel=False,
            routing_method=Names.DeepSeekV3,
        )

    def _maybe_dispatch(self, hidden_states, router_logits):
        pass

    def _forward_impl(self, hidden_states, router_logits, shared_experts_input):
        self._maybe_dispatch(hidden_states, self.gate(hidden_states))
        return self.kernel(hidden_states)


def rows(count):
    return torch.eye(EXPERTS, WIDTH)[torch.arange(count) % EXPERTS]


def watch(runner):
    """The site, and the gaps that it leaves."""
    sites, gaps = [], []
    plan = SimpleNamespace(add=sites.append, skip=lambda site, _: gaps.append(site))
    Watcher(runner, "layers.0.mlp.experts").install(plan)
    return sites[0], gaps
