"""Names every decision in a resolved configuration, and in the layers that vLLM builds from it."""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

# These describe the checkpoint or the process, and decide nothing.
_NOT_DECISIONS = {
    *("model", "model_weights", "tokenizer", "served_model_name", "instance_id"),
    "mm_shm_cache_buffer_name",
    *("hf_config", "hf_text_config", "hf_overrides", "model_arch_config"),
    *("static_forward_context", "static_all_moe_layers", "quant_config"),
}
_DEPTH = 3


def resolve(options: Mapping[str, Any]) -> VllmConfig:
    return AsyncEngineArgs(**options).create_engine_config(UsageContext.OPENAI_API_SERVER)


def decisions(config: VllmConfig) -> dict[str, str]:
    _pass_for_the_first_rank(config.parallel_config.tensor_parallel_size)
    dtype = config.model_config.dtype
    assert isinstance(dtype, torch.dtype)
    with set_current_vllm_config(config):
        with set_default_torch_dtype(dtype), torch.device("meta"):
            model = initialize_model(config)
        current_platform.update_block_size_for_backend(config)
    found = defaultdict(set)
    for module in model.modules():
        for name, value in _choices(module, type(module).__name__, _DEPTH):
            found[name].add(value)
    return {
        **dict(_settings(config)),
        **{name: ", ".join(sorted(values)) for name, values in found.items()},
        "fused_sampler": str(flashinfer_sampler_supported()),
    }


def _pass_for_the_first_rank(ranks: int) -> None:
    sizes = {"WORLD": ranks, "TP": ranks, "ETP": ranks, "EP": ranks}
    for name in (*sizes, "PP", "DP", "DCP", "PCP"):
        size = sizes.get(name, 1)
        group = SimpleNamespace(
            world_size=size,
            device_group=SimpleNamespace(rank=lambda: 0, size=lambda size=size: size),
            rank=0,
            rank_in_group=0,
            is_first_rank=True,
            is_last_rank=True,
            device_communicator=None,
        )
        setattr(parallel_state, f"_{name}", group)


def _settings(config: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    for field in dataclasses.fields(config):
        if field.name in _NOT_DECISIONS or field.name.startswith("_"):
            continue
        value = getattr(config, field.name, None)
        if dataclasses.is_dataclass(value):
            yield from _settings(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, str(sorted(value) if isinstance(value, set) else value)


def _choices(owner: object, path: str, depth: int) -> Iterator[tuple[str, str]]:
    """Whatever a layer holds that could select code: classes, methods, switches and versions."""
    for attribute, value in vars(owner).items():
        name = f"{path}.{attribute}"
        if isinstance(value, type | MethodType):
            yield name, value.__name__
        elif isinstance(value, enum.Enum):
            yield name, value.name
        elif isinstance(value, bool) or attribute.endswith("version"):
            yield name, str(value)
        elif _is_a_part(value):
            yield name, type(value).__name__
            if depth and not isinstance(value, torch.nn.Module):
                yield from _choices(value, name, depth - 1)


def _is_a_part(value: object) -> bool:
    home = type(value).__module__
    is_a_setting = home.startswith(("vllm.config", "vllm.transformers_utils"))
    return home.startswith("vllm.") and not is_a_setting and hasattr(value, "__dict__")
