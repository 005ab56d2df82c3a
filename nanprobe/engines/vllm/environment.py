"""What an incident records of a vLLM server's set-up."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nanprobe.engines.vllm.contain import support
from nanprobe.settings import Settings
from nanprobe.tracer.identity import Identity, describe_environment

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu_worker import Worker


def identify(worker: Worker, settings: Settings) -> Identity:
    from vllm.distributed import get_pp_group, get_tp_group

    config = worker.vllm_config
    parallel, mode = config.parallel_config, config.compilation_config.mode
    replica = parallel.data_parallel_index
    assert worker.device is not None
    stage = get_pp_group().rank_in_group
    environment = describe_environment(worker.device) | {
        "engine": "vllm",
        "level": settings.level,
        "contain": settings.contain,
        "model": Path(config.model_config.model).name,  # a full path may hold a user's name
        "architecture": type(worker.get_model()).__name__,
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "quantization": config.model_config.quantization,
        "compilation": None if mode is None else mode.name,
        "async_scheduling": config.scheduler_config.async_scheduling,
        "parallel": {
            "world_size": parallel.world_size,
            "tp_size": parallel.tensor_parallel_size,
            "pp_size": parallel.pipeline_parallel_size,
            "dp_size": parallel.data_parallel_size,
            "expert_parallel": parallel.enable_expert_parallel,
            "tp_rank": get_tp_group().rank_in_group,
            "pp_rank": stage,
            "dp_rank": replica,
        },
    }
    environment |= details(worker)
    # `worker.rank` starts again in each data-parallel replica.
    return Identity(environment, replica * parallel.world_size + worker.rank, stage)


def details(worker: Worker) -> dict[str, Any]:
    """Give what only reports need. vLLM settles some of it after loading, so it is read twice."""
    found: dict[str, Any] = {}
    for describe in (_checkpoint, _quantization, _scheduling, _given_backends, _alternatives):
        with contextlib.suppress(AttributeError):  # a renamed option is no reason to stop tracing
            found |= describe(worker.vllm_config)
    if others := vars(worker).get("nanprobe_other_backends"):
        found["alternatives"] = found.get("alternatives", {}) | others
    return found


def _checkpoint(config: VllmConfig) -> dict[str, Any]:
    """vLLM's own class may be only TransformersForCausalLM, which runs many architectures."""
    return {"checkpoint_architecture": next(iter(config.model_config.architectures or ()), None)}


def _quantization(config: VllmConfig) -> dict[str, bool]:
    model = config.model_config
    is_online = model.quantization and not model.model_arch_config.quantization_config
    return {"quantized_online": True} if is_online else {}


def _scheduling(config: VllmConfig) -> dict[str, Any]:
    cache, draft = config.cache_config, config.speculative_config
    return {
        "enforce_eager": config.model_config.enforce_eager,
        "prefix_caching": cache.enable_prefix_caching,
        "block_size": cache.block_size,
        "block_size_given": cache.user_specified_block_size,
        "max_model_len": config.model_config.max_model_len,
        "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "speculative_method": draft.method if draft else None,
        **({"num_speculative_tokens": draft.num_speculative_tokens} if draft else {}),
    }


def _given_backends(config: VllmConfig) -> dict[str, Any]:
    """List the backends that a flag chose, and not vLLM."""
    attention = config.attention_config
    prefill = getattr(attention, "mla_prefill_backend", None)  # 0.18 and 0.20 have no such option
    given = {
        "attention_backend": attention.backend and attention.backend.name,
        "mla_prefill_backend": prefill and prefill.name,
        "flash_attn_version": attention.flash_attn_version,
        "moe_backend": config.kernel_config.moe_backend,
    }
    return {key: name for key, name in given.items() if name and name != "auto"}


def _alternatives(config: VllmConfig) -> dict[str, Any]:
    from vllm.platforms import current_platform

    quantization = config.quant_config
    takes_bfloat16 = torch.bfloat16 in current_platform.supported_dtypes and (
        quantization is None or torch.bfloat16 in quantization.get_supported_act_dtypes()
    )
    return {"alternatives": {"contain": not support.untested(config), "bfloat16": takes_bfloat16}}
