"""Seeded random weights, under the names that published checkpoints use.

Matrices are scaled by their fan-in. vLLM's dummy weights give nearly uniform logits, which
would hide a wrong kernel.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from rig.checkpoints import configs as c
from rig.checkpoints import formats


class _Builder:
    def __init__(self, layers: int = c.LAYERS) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)
        self.linear("model.embed_tokens", c.HIDDEN, c.VOCABULARY, gain=c.HIDDEN**0.5)
        self.linear("lm_head", c.HIDDEN, c.VOCABULARY)
        self.norm("model.norm", c.HIDDEN)
        for layer in range(layers):
            self.norm(f"model.layers.{layer}.input_layernorm", c.HIDDEN)
            self.norm(f"model.layers.{layer}.post_attention_layernorm", c.HIDDEN)

    def normal(self, *shape: int, std: float) -> Tensor:
        return torch.randn(shape, generator=self._generator) * std

    def norm(self, name: str, width: int) -> None:
        self.tensors[f"{name}.weight"] = torch.ones(width, dtype=torch.bfloat16)

    def linear(self, name: str, fan_in: int, fan_out: int, gain: float = 1) -> None:
        weight = self.normal(fan_out, fan_in, std=gain * fan_in**-0.5)
        self.tensors[f"{name}.weight"] = weight.bfloat16()

    def mlp(self, name: str, width: int, form: formats.Format = formats.plain) -> None:
        for projection, fan_in, fan_out in _mlp_shapes(width):
            std = fan_in**-0.5
            for key, tensor in form(self.normal(fan_out, fan_in, std=std), std).items():
                self.tensors[f"{name}.{projection}.{key}"] = tensor


def deepseek(
    layers: int, blocks: Mapping[str, formats.Format], width: int = c.EXPERT_WIDTH
) -> dict[str, Tensor]:
    """`blocks` gives the format of each MLP or set of experts that is not plain."""
    build = _Builder(layers)
    for layer in range(layers):
        attention = f"model.layers.{layer}.self_attn"
        build.linear(f"{attention}.q_a_proj", c.HIDDEN, c.Q_LATENT)
        build.norm(f"{attention}.q_a_layernorm", c.Q_LATENT)
        # The gain sharpens attention, so that reading the wrong keys changes the output.
        query_width = c.HEADS * (c.NOPE_DIM + c.ROPE_DIM)
        build.linear(f"{attention}.q_b_proj", c.Q_LATENT, query_width, gain=2)
        build.linear(f"{attention}.kv_a_proj_with_mqa", c.HIDDEN, c.KV_LATENT + c.ROPE_DIM)
        build.norm(f"{attention}.kv_a_layernorm", c.KV_LATENT)
        build.linear(f"{attention}.kv_b_proj", c.KV_LATENT, c.HEADS * (c.NOPE_DIM + c.VALUE_DIM))
        build.linear(f"{attention}.o_proj", c.HEADS * c.VALUE_DIM, c.HIDDEN)

        mlp = f"model.layers.{layer}.mlp"
        if layer < c.DEEPSEEK["first_k_dense_replace"]:
            build.mlp(mlp, c.MLP_WIDTH, blocks.get(mlp, formats.plain))
            continue
        build.linear(f"{mlp}.gate", c.HIDDEN, c.EXPERTS)
        build.tensors[f"{mlp}.gate.e_score_correction_bias"] = build.normal(c.EXPERTS, std=0.05)
        shared, routed = f"{mlp}.shared_experts", f"{mlp}.experts"
        build.mlp(shared, width, blocks.get(shared, formats.plain))
        for expert in range(c.EXPERTS):
            build.mlp(f"{routed}.{expert}", width, blocks.get(routed, formats.plain))
    return build.tensors


def llama() -> dict[str, Tensor]:
    build = _Builder()
    for layer in range(c.LAYERS):
        attention = f"model.layers.{layer}.self_attn"
        build.linear(f"{attention}.q_proj", c.HIDDEN, c.HIDDEN, gain=2)
        build.linear(f"{attention}.k_proj", c.HIDDEN, c.LLAMA_KV_HEADS * c.LLAMA_HEAD_DIM)
        build.linear(f"{attention}.v_proj", c.HIDDEN, c.LLAMA_KV_HEADS * c.LLAMA_HEAD_DIM)
        build.linear(f"{attention}.o_proj", c.HIDDEN, c.HIDDEN)
        build.mlp(f"model.layers.{layer}.mlp", c.MLP_WIDTH)
    return build.tensors


def _mlp_shapes(width: int) -> list[tuple[str, int, int]]:
    return [
        ("gate_proj", c.HIDDEN, width),
        ("up_proj", c.HIDDEN, width),
        ("down_proj", width, c.HIDDEN),
    ]
