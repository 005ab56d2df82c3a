"""Small seeded checkpoints, shaped like the models that nanprobe is for."""

import json
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from rig.checkpoints import configs, weights
from rig.checkpoints.tokenizer import write_tokenizer

KINDS = ("moe", "nvfp4", "kimi", "dense")


def checkpoint(
    kind: str, folder: Path | str, *, edit: Callable[[dict[str, Tensor]], object] | None = None
) -> Path:
    """Writes a model into `folder` and returns it. `edit` may change the weights in place.

    "moe" is a DeepSeek-V3 whose routed experts hold the values that "nvfp4" stores quantised.
    "kimi" is "nvfp4" inside the Kimi-K2.5 wrapper. "dense" is a Llama.
    """
    if kind == "moe":
        config, tensors = configs.DEEPSEEK, weights.deepseek(quantized=False)
    elif kind == "nvfp4":
        config, tensors = configs.DEEPSEEK_NVFP4, weights.deepseek(quantized=True)
    elif kind == "kimi":
        text_model = weights.deepseek(quantized=True)
        config = configs.KIMI
        tensors = {f"language_model.{name}": tensor for name, tensor in text_model.items()}
    elif kind == "dense":
        config, tensors = configs.LLAMA, weights.llama()
    else:
        raise ValueError(f"kind is {kind!r}; choose from {KINDS}")
    if edit is not None:
        edit(tensors)

    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if kind == "kimi":
        (folder / "preprocessor_config.json").write_text(json.dumps(configs.KIMI_PREPROCESSOR))
    write_tokenizer(folder, configs.VOCABULARY)
    return folder
