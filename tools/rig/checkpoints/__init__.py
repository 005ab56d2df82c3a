"""Small seeded checkpoints, shaped like the models that nanprobe is for."""

import json
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from rig.checkpoints import configs, formats, weights
from rig.checkpoints.tokenizer import write_tokenizer

KINDS = ("moe", "nvfp4", "kimi", "kimi_int4", "mixed", "experts", "modelopt", "dense")


def checkpoint(
    kind: str, folder: Path | str, *, edit: Callable[[dict[str, Tensor]], object] | None = None
) -> Path:
    """Writes a model into `folder` and returns it. `edit` may change the weights in place.

    "moe" is a DeepSeek-V3 whose routed experts hold the values that "nvfp4" stores quantised.
    "kimi" is "nvfp4" inside the Kimi-K2.5 wrapper, and "kimi_int4" has INT4 experts there.
    "mixed" has another format in each of its six layers, and "experts" has the formats for which
    an H200 and a B200 choose different kernels.
    "modelopt" has its routed experts and its dense MLP in ModelOpt's NVFP4. "dense" is a Llama.
    """
    if kind == "moe":
        config, tensors = configs.DEEPSEEK, _with_experts(formats.rounded_to_nvfp4)
    elif kind == "nvfp4":
        config, tensors = configs.DEEPSEEK_NVFP4, _with_experts(formats.compressed_nvfp4)
    elif kind == "kimi":
        config, tensors = configs.KIMI, _wrapped(_with_experts(formats.compressed_nvfp4))
    elif kind == "kimi_int4":
        config, tensors = configs.KIMI_INT4, _wrapped(_with_experts(formats.int4))
    elif kind == "mixed":
        config = configs.DEEPSEEK_MIXED
        tensors = weights.deepseek(configs.MIXED_LAYERS, configs.MIXED_BLOCKS)
    elif kind == "experts":
        config = configs.DEEPSEEK_EXPERTS
        tensors = weights.deepseek(
            configs.MIXED_LAYERS, configs.EXPERT_BLOCKS, configs.WIDE_EXPERTS
        )
    elif kind == "modelopt":
        config = configs.DEEPSEEK_MODELOPT
        tensors = _with_experts(formats.modelopt_nvfp4, dense=formats.modelopt_nvfp4)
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
    if "vision_config" in config:
        (folder / "preprocessor_config.json").write_text(json.dumps(configs.KIMI_PREPROCESSOR))
    write_tokenizer(folder, configs.VOCABULARY)
    return folder


def _wrapped(text_model: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"language_model.{name}": tensor for name, tensor in text_model.items()}


def _with_experts(form: formats.Format, dense: formats.Format = formats.plain) -> dict[str, Tensor]:
    blocks = {f"model.layers.{layer}.mlp.experts": form for layer in range(configs.LAYERS)}
    return weights.deepseek(configs.LAYERS, blocks | {"model.layers.0.mlp": dense})
