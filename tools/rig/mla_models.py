"""Turns the DeepSeek-V3 checkpoint into the models whose MLA layers are classes of their own."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor

_KIMI_EXPERT_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_SPARSE_CLASSES = {
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
}
INDEX_TOPK = 128  # the least that vLLM's kernels take
_INDEX_HEADS, _INDEX_WIDTH = 4, 128


def as_kimi_k3(model: Path, **overrides: Any) -> Path:
    """Makes a "moe" checkpoint Kimi-K3's text model, all of MLA layers, and returns its folder.

    Kimi-Linear is the same class. `overrides` go into config.json.
    """
    with _edited(model) as (config, tensors):
        layers = config["num_hidden_layers"]
        for name in [name for name in tensors if _is_in_moe(name, config)]:
            *path, projection, kind = name.replace(".mlp.", ".block_sparse_moe.").split(".")
            projection = _KIMI_EXPERT_NAMES[projection] if "experts" in path else projection
            tensors[".".join([*path, projection, kind])] = tensors.pop(name)
        config.update(
            architectures=["KimiLinearForCausalLM"],
            model_type="kimi_linear",
            pad_token_id=None,
            mla_use_nope=True,
            num_experts=config.pop("n_routed_experts"),
            num_experts_per_token=config.pop("num_experts_per_tok"),
            num_shared_experts=config.pop("n_shared_experts"),
            # Its layers count from 1.
            linear_attn_config={
                "kda_layers": [],
                "full_attn_layers": list(range(1, layers + 1)),
                "num_heads": 2,
                "head_dim": 64,
                "short_conv_kernel_size": 4,
            },
        )
        config.update(overrides)
        if not config["linear_attn_config"]["kda_layers"]:
            config["layer_types"] = ["full_attention"] * layers  # so vLLM takes it for no hybrid
    return model


def as_sparse(model: Path, model_type: str = "deepseek_v32", *, head_copies: int = 1) -> Path:
    """Gives a "moe" checkpoint indexers, and returns its folder.

    "deepseek_v32" is DeepSeek-V3.2. "glm_moe_dsa" is GLM-5, whose last layer has no indexer and
    uses the choices of the one before. "deepseek_v3" keeps vLLM's general `MLAAttention`, as other
    sparse models do. vLLM picks a backend by the number of heads, which `head_copies` multiplies.
    A draft layer must have been added before.
    """
    glm = model_type == "glm_moe_dsa"
    generator = torch.Generator().manual_seed(1)

    def matrix(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=generator).mul(columns**-0.5).bfloat16()

    with _edited(model) as (config, tensors):
        layers, hidden = config["num_hidden_layers"], config["hidden_size"]
        kinds = ["full"] * (layers - glm) + ["shared"] * glm
        drafts = ["full"] * config.get("num_nextn_predict_layers", 0)
        for layer, kind in enumerate(kinds + drafts):
            prefix = f"model.layers.{layer}.self_attn"
            for name, axis in (("q_b_proj", 0), ("kv_b_proj", 0), ("o_proj", 1)):
                copies = [tensors[f"{prefix}.{name}.weight"]] * head_copies
                tensors[f"{prefix}.{name}.weight"] = torch.cat(copies, axis)
            indexer = {
                "wq_b.weight": matrix(_INDEX_HEADS * _INDEX_WIDTH, config["q_lora_rank"]),
                "wk.weight": matrix(_INDEX_WIDTH, hidden),
                "weights_proj.weight": matrix(_INDEX_HEADS, hidden),
                "k_norm.weight": torch.ones(_INDEX_WIDTH),
                "k_norm.bias": torch.zeros(_INDEX_WIDTH),
            }
            if kind == "full":
                tensors |= {f"{prefix}.indexer.{name}": each for name, each in indexer.items()}
        config.update(
            architectures=[_SPARSE_CLASSES[model_type]],
            model_type=model_type,
            num_attention_heads=config["num_attention_heads"] * head_copies,
            num_key_value_heads=config["num_key_value_heads"] * head_copies,
            index_topk=INDEX_TOPK,
            index_n_heads=_INDEX_HEADS,
            index_head_dim=_INDEX_WIDTH,
            **({"indexer_types": kinds, "indexer_rope_interleave": True} if glm else {}),
        )
    return model


def _is_in_moe(name: str, config: dict[str, Any]) -> bool:
    return ".mlp." in name and int(name.split(".")[2]) >= config["first_k_dense_replace"]


@contextlib.contextmanager
def _edited(model: Path) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    config = json.loads((model / "config.json").read_text())
    if config["model_type"] != "deepseek_v3":
        raise ValueError(f"this is made from a deepseek_v3 checkpoint, not {config['model_type']}")
    tensors = load((model / "model.safetensors").read_bytes())
    yield config, tensors
    save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})
    (model / "config.json").write_text(json.dumps(config, indent=2))
