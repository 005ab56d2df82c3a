"""Turns the Llama checkpoint into a Granite with sinks, and a sliding window in its odd layers."""

import json
from pathlib import Path

import torch
from safetensors.torch import load, save_file

WINDOW = 24  # no multiple of a page, so that a window starts inside one
_CACHE_SCALES = {"k_scale": 0.0625, "v_scale": 0.03125}
_ONLY_THE_CACHE = {
    "quant_method": "compressed-tensors",
    "format": "dense",
    "config_groups": {},
    "kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True},
}


def as_windowed(model: Path) -> Path:
    """Adds sinks, windows and the scales of an FP8 cache to a "dense" checkpoint."""
    config = json.loads((model / "config.json").read_text())
    if config["model_type"] != "llama":
        raise ValueError(f"Granite is made from a llama checkpoint, not {config['model_type']}")
    tensors, layers = load((model / "model.safetensors").read_bytes()), config["num_hidden_layers"]
    for layer in range(layers):
        sinks = torch.linspace(-1, 3, config["num_attention_heads"], dtype=torch.bfloat16)
        tensors[f"model.layers.{layer}.self_attn.sinks"] = sinks
        for name, scale in _CACHE_SCALES.items():
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor([scale])
    save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})
    config.update(
        model_type="granite_swa",
        architectures=["GraniteSWAForCausalLM"],
        attention_multiplier=config["head_dim"] ** -0.5,
        quantization_config=_ONLY_THE_CACHE,
        sliding_window=WINDOW,
        layer_types=[("full_attention", "sliding_attention")[at % 2] for at in range(layers)],
    )
    (model / "config.json").write_text(json.dumps(config, indent=2))
    return model
