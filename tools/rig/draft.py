"""Draft models for speculative decoding: DeepSeek's multi-token prediction layer, and EAGLE3."""

import json
import re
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


def eagle3(model: Path, folder: Path) -> dict[str, Any]:
    """Writes an EAGLE3 draft for a dense checkpoint, and returns its `speculative_config`."""
    config = json.loads((model / "config.json").read_text())
    target = load((model / "model.safetensors").read_bytes())
    layers, width, first = config["num_hidden_layers"], config["hidden_size"], "model.layers.0."
    own = {name.removeprefix(first): t for name, t in target.items() if name.startswith(first)}
    draft = {
        # Its attention reads a token's embedding and the target's state, side by side.
        f"midlayer.{name}": t.repeat(1, 2) / 2 if re.search("[qkv]_proj", name) else t
        for name, t in own.items()
        if not re.search("[qk]_norm", name)
    }
    draft |= {
        "midlayer.hidden_norm.weight": target["model.norm.weight"],
        "fc.weight": torch.eye(width, dtype=torch.bfloat16).repeat(1, layers),
        "norm.weight": target["model.norm.weight"],
        "lm_head.weight": target["lm_head.weight"],
    }
    config |= {
        "model_type": "llama",
        "architectures": ["Eagle3LlamaForCausalLM"],
        "num_hidden_layers": 1,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": list(range(layers))},
    }
    folder.mkdir(parents=True)
    tensors = {name: tensor.clone() for name, tensor in draft.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return {**MTP, "method": "eagle3", "model": str(folder)}
