"""A draft model for speculative decoding: DeepSeek's multi-token prediction layer."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor

# A value for vLLM's `speculative_config`. The target verifies three rows a request.
MTP: dict[str, Any] = {"method": "mtp", "num_speculative_tokens": 2}


def add_draft(model: Path, *, edit: Callable[[dict[str, Tensor]], object] | None = None) -> Path:
    """Appends a prediction layer to a DeepSeek checkpoint, and returns its folder.

    The decoder block is a copy of the target's last, so it is quantised as the target is.
    `edit` may change the draft's weights in place.
    """
    config = json.loads((model / "config.json").read_text())
    if config["model_type"] != "deepseek_v3":
        raise ValueError(f"a draft needs a deepseek_v3 checkpoint, not {config['model_type']}")
    target = load((model / "model.safetensors").read_bytes())
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    last = f"model.layers.{layers - 1}."
    mixing = torch.randn(width, 2 * width, generator=torch.Generator().manual_seed(1))
    parts = {
        **{name.removeprefix(last): t for name, t in target.items() if name.startswith(last)},
        "embed_tokens.weight": target["model.embed_tokens.weight"],
        "enorm.weight": target["model.norm.weight"],
        "hnorm.weight": target["model.norm.weight"],
        "eh_proj.weight": (mixing * (2 * width) ** -0.5).bfloat16(),
        "shared_head.norm.weight": target["model.norm.weight"],
        "shared_head.head.weight": target["lm_head.weight"],
    }
    draft = {f"model.layers.{layers}.{name}": tensor.clone() for name, tensor in parts.items()}
    if edit is not None:
        edit(draft)

    save_file({**target, **draft}, model / "model.safetensors", metadata={"format": "pt"})
    config["num_nextn_predict_layers"] = 1
    (model / "config.json").write_text(json.dumps(config, indent=2))
    return model
