"""A LoRA adapter for the `dense` checkpoint, as PEFT saves one."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

RANK = 8


def lora_adapter(
    model: Path, folder: Path, *, edit: Callable[[dict[str, Tensor]], object] | None = None
) -> Path:
    """Adapts every projection. `edit` gets the weights, named as `<layer's path>.lora_A`."""
    generator, weights = torch.Generator().manual_seed(2), {}
    for name, base in load_file(model / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            path, (outputs, inputs) = name.removesuffix(".weight"), base.shape
            weights[f"{path}.lora_A"] = torch.randn(RANK, inputs, generator=generator) * 0.05
            weights[f"{path}.lora_B"] = torch.randn(outputs, RANK, generator=generator) * 0.05
    if edit is not None:
        edit(weights)
    folder.mkdir(parents=True)
    named = {f"base_model.model.{name}.weight": tensor for name, tensor in weights.items()}
    save_file(named, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-2] for name in weights})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
