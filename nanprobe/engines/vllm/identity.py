"""Which rank this is, and how the engine is configured."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from nanprobe.settings import Settings
from nanprobe.tracer.environment import describe_environment
from nanprobe.tracer.identity import Identity

if TYPE_CHECKING:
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
    # `worker.rank` starts again in each data-parallel replica.
    return Identity(environment, replica * parallel.world_size + worker.rank, stage)
