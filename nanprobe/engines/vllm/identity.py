"""Which rank this is, and how the engine is configured."""

from pathlib import Path
from typing import Any

from nanprobe.settings import Settings
from nanprobe.tracer.environment import describe_environment
from nanprobe.tracer.identity import Identity


def identify(worker: Any, settings: Settings) -> Identity:
    from vllm.distributed import get_pp_group, get_tp_group

    config = worker.vllm_config
    parallel = config.parallel_config
    replica = _look_up(parallel, "data_parallel_index") or 0
    stage = get_pp_group().rank_in_group
    environment = describe_environment(worker.device) | {
        "engine": "vllm",
        "level": settings.level,
        "model": Path(config.model_config.model).name,  # a full path may hold a user's name
        "architecture": type(worker.get_model()).__name__,
        "dtype": str(config.model_config.dtype).removeprefix("torch."),
        "kv_cache_dtype": _look_up(config, "cache_config.cache_dtype"),
        "quantization": _look_up(config, "model_config.quantization"),
        "compilation": _look_up(config, "compilation_config.mode.name"),
        "async_scheduling": _look_up(config, "scheduler_config.async_scheduling"),
        "parallel": {
            "world_size": parallel.world_size,
            "tp_size": parallel.tensor_parallel_size,
            "pp_size": parallel.pipeline_parallel_size,
            "dp_size": parallel.data_parallel_size,
            "expert_parallel": _look_up(parallel, "enable_expert_parallel"),
            "tp_rank": get_tp_group().rank_in_group,
            "pp_rank": stage,
            "dp_rank": replica,
        },
    }
    # `worker.rank` starts again in each data-parallel replica.
    return Identity(environment, replica * parallel.world_size + worker.rank, stage)


def _look_up(value: Any, path: str) -> Any:
    """A detail that this vLLM lacks is no reason to stop tracing."""
    for name in path.split("."):
        value = getattr(value, name, None)
    return value if isinstance(value, str | int | None) else str(value)
