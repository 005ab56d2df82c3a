"""Turns the Llama checkpoint into a Qwen3.

vLLM serves Llama through its Transformers backend, and Qwen3 with classes of its own.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load, save_file


def as_qwen3(model: Path) -> Path:
    """Adds Qwen3's query and key norms to a "dense" checkpoint, and returns its folder."""
    config = json.loads((model / "config.json").read_text())
    if config["model_type"] != "llama":
        raise ValueError(f"Qwen3 is made from a llama checkpoint, not {config['model_type']}")
    tensors = load((model / "model.safetensors").read_bytes())
    for layer in range(config["num_hidden_layers"]):
        for norm in ("q_norm", "k_norm"):
            weight = torch.ones(config["head_dim"], dtype=torch.bfloat16)
            tensors[f"model.layers.{layer}.self_attn.{norm}.weight"] = weight
    save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})
    config.update(model_type="qwen3", architectures=["Qwen3ForCausalLM"])
    (model / "config.json").write_text(json.dumps(config, indent=2))
    return model
