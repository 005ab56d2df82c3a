"""vLLM's engine options for each mode, as keywords for `LLM` or as flags for `vllm serve`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Far apart, so that most batches are padded.
CAPTURE_SIZES = [1, 4, 48]

_COMPILATION: dict[str, dict[str, Any]] = {
    "eager": {},
    "compiled": {"mode": 3, "cudagraph_mode": "NONE"},
    "piecewise": {"mode": 3, "cudagraph_mode": "PIECEWISE"},
    "full": {"mode": 3, "cudagraph_mode": "FULL_AND_PIECEWISE"},
    "breakable": {"cudagraph_mode": "FULL_AND_PIECEWISE"},
}
MODES = tuple(_COMPILATION)

# A published model has far more layers than the rig's, and its longest request must fit the cache.
_PUBLISHED_MODEL_LEN = 2048

_DEFAULTS = {
    "max_model_len": 16384,
    # The profile run is this long, and at 8,000 tokens it adds seconds to every start.
    "max_num_batched_tokens": 512,
    "max_num_seqs": 8,
}


def mode_variables(mode: str) -> dict[str, str]:
    """vLLM overwrites the option of the same name, so only the variable counts."""
    return {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"} if mode == "breakable" else {}


def engine_options(model: Path, mode: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The rig's defaults under `overrides`. A `compilation_config` is merged with the mode's."""
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}; choose from {MODES}")
    options: dict[str, Any] = {**_DEFAULTS, "enforce_eager": mode == "eager"}
    config = json.loads((model / "config.json").read_text())
    if "vision_config" in config:
        options["language_model_only"] = True
    positions = config.get("max_position_embeddings", options["max_model_len"])
    if positions < options["max_model_len"]:
        options["max_model_len"] = min(positions, _PUBLISHED_MODEL_LEN)
    compilation = dict(_COMPILATION[mode])
    if compilation.get("cudagraph_mode", "NONE") != "NONE":
        compilation["cudagraph_capture_sizes"] = CAPTURE_SIZES
    compilation.update(overrides.get("compilation_config", {}))
    return {**options, **overrides, "compilation_config": compilation}


def as_flags(options: Mapping[str, Any]) -> list[str]:
    flags = []
    for keyword, value in options.items():
        name = keyword.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags
