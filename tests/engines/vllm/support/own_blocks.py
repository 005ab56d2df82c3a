"""Importing this gives Qwen3's layer 1 a mixer and a feed-forward that no seam knows.

When not compiled, the feed-forward gets each tensor rank's own rows, as in the newest models.
"""

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.models import qwen3

ROWS = 512


class Core(nn.Module, AttentionLayerBase):
    def __init__(self):
        super().__init__()
        self.fault = torch.zeros(ROWS, 1)  # added to the result, by the position

    def get_attn_backend(self):
        from vllm.v1.attention.backends.flashinfer import FlashInferBackend

        return FlashInferBackend

    def get_kv_cache_config(self, vllm_config):
        return None

    def forward(self, x, positions):
        return x.tanh() + self.fault[positions]


class OwnMixer(nn.Module):
    def __init__(self, width, prefix):
        super().__init__()
        self.enter = ColumnParallelLinear(width, width, bias=False, prefix=f"{prefix}.enter")
        self.leave = RowParallelLinear(width, width, bias=False, prefix=f"{prefix}.leave")
        self.core = Core()

    def forward(self, positions, hidden_states):
        return self.leave(self.core(self.enter(hidden_states)[0], positions))[0]


class OwnFeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.one, self.two = nn.Linear(width, width), nn.Linear(width, width)
        self.fault = torch.zeros(ROWS, 1)  # by the row's place in this rank's shard

    def forward(self, x):
        y = self.two(self.one(x).relu())
        return y if torch.compiler.is_compiling() else y + self.fault[: len(y)]


class OwnLayer(qwen3.Qwen3DecoderLayer):
    def __init__(self, config, *args, prefix, **kwargs):
        super().__init__(config, *args, prefix=prefix, **kwargs)
        self.use_sequence_parallel = False
        if prefix.endswith(".1"):
            compilation = get_current_vllm_config().compilation_config
            self.use_sequence_parallel = not compilation.mode
            self.self_attn = OwnMixer(config.hidden_size, f"{prefix}.self_attn")
            self.mlp = OwnFeedForward(config.hidden_size)
            del compilation.static_forward_context[f"{prefix}.self_attn.attn"]
            compilation.static_forward_context[f"{prefix}.self_attn.core"] = self.self_attn.core

    def forward(self, positions, hidden_states, residual):
        if not self.use_sequence_parallel:
            return super().forward(positions, hidden_states, residual)
        x, residual = self.input_layernorm(hidden_states, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions, x), residual)
        group, tokens = get_tp_group(), len(x)
        size = -(-tokens // group.world_size)
        x = nn.functional.pad(x, (0, 0, 0, size * group.world_size - tokens))
        x = self.mlp(x[group.rank_in_group * size :][:size])
        return group.all_gather(x, 0)[:tokens], residual


qwen3.Qwen3Model.decoder_layer_type = OwnLayer


class Extension:
    """What `worker_extension_cls` names, to have a worker import this module."""
