"""Importing this gives each tensor rank its own rows in DeepSeek's dense MLP.

DeepSeek-V3.2, GLM-5 and Kimi-K3 do that, but their attention kernels have no stand-ins.
"""

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.models import deepseek_v2

ROWS = 512


class ShardedMLP(deepseek_v2.DeepseekV2MLP):
    def __init__(self, *args, prefix, **kwargs):
        self.is_sharded = prefix.endswith(".mlp")  # and not the shared experts
        if self.is_sharded:
            kwargs["is_sequence_parallel"] = True
        super().__init__(*args, prefix=prefix, **kwargs)
        self.fault = torch.zeros(
            ROWS, 1
        )  # added to the activation, by the row's place in the batch

    def forward(self, x):
        if not self.is_sharded:
            return super().forward(x)
        group, tokens = get_tp_group(), len(x)
        size = -(-tokens // group.world_size)
        own = slice(group.rank_in_group * size, (group.rank_in_group + 1) * size)
        x = torch.nn.functional.pad(x, (0, 0, 0, size * group.world_size - tokens))[own]
        x = self.act_fn(self.gate_up_proj(x)[0]) + self.fault[own]
        return group.all_gather(self.down_proj(x)[0], 0)[:tokens]


deepseek_v2.DeepseekV2MLP = ShardedMLP


class Extension:
    """What `worker_extension_cls` names, to have a worker import this module."""
