"""What vLLM decides for a model: on a real GPU's platform, and on the rig. No kernel runs."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rig.checkpoints import checkpoint
from rig.environment import GPU, child_environment
from rig.options import engine_options
from rig.process import RigError

# For each kind of checkpoint, the value of each decision by its name.
Decisions = dict[str, dict[str, str]]

# Some choices depend on a layer's shape, so the GPU is given Kimi-K2's, or Llama-3-8B's.
_KIMI_SIZES = {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "num_experts_per_tok": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "vocab_size": 163840,
}
_LLAMA_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
}
_KIMI = {"hf_overrides": {"text_config": _KIMI_SIZES}, "language_model_only": True}
_FULL_SIZE: dict[str, dict[str, Any]] = {
    "kimi": _KIMI,
    "kimi_int4": _KIMI,
    "dense": {"hf_overrides": _LLAMA_SIZES},
}
KINDS = tuple(_FULL_SIZE)
# With one rank, nothing would be decided about collectives.
_RANKS = {"tensor_parallel_size": 2}


def on_cuda(gpu: str, folder: Path) -> Decisions:
    """`vllm serve` of full-size layers, with vLLM's defaults and its own CUDA platform."""
    options = {
        kind: {"model": str(checkpoint(kind, folder / kind)), **_RANKS, **sizes}
        for kind, sizes in _FULL_SIZE.items()
    }
    return _resolve("cuda", gpu, options, folder)


def on_the_rig(gpu: str, folder: Path) -> Decisions:
    """The rig's own checkpoints, in the mode `full`."""
    models = {kind: checkpoint(kind, folder / kind) for kind in KINDS}
    options = {
        kind: {"model": str(model), **engine_options(model, "full", _RANKS)}
        for kind, model in models.items()
    }
    return _resolve("rig", gpu, options, folder)


def _resolve(side: str, gpu: str, options: Mapping[str, Any], folder: Path) -> Decisions:
    done = subprocess.run(
        [sys.executable, "-m", "rig.decisions.host", side, json.dumps(options)],
        env=child_environment(folder, None, {GPU: gpu}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise RigError(f"vLLM could not decide for a {gpu} on the {side} side:\n{done.stdout}")
    return {kind: json.loads((folder / f"{kind}.json").read_text()) for kind in options}
