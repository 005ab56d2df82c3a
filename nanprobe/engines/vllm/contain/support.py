"""Where containment runs, and what the operator is told where it does not.

It changes what is served, by way of vLLM's private methods. So it runs only where it was tested.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

from nanprobe.engines.vllm.profile import PROFILE
from nanprobe.errors import log

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_RELEASE = ".".join(map(str, PROFILE.release))
_CONNECTOR = (
    "The KV connector may save a fault's bad blocks, and load them again here or on another "
    "server, so after an incident clear its store as well."
)


def untested(config: VllmConfig) -> str:
    """Say what about this server was never tested with containment. Empty if nothing."""
    import vllm

    if not vllm.__version__.startswith(f"{_RELEASE}."):
        return f"it was tested on vLLM {_RELEASE} only, and this is {vllm.__version__}"
    parallel, model, draft = config.parallel_config, config.model_config, config.speculative_config
    is_generative = model.runner_type == "generate" and not model.is_diffusion
    features = {
        "a KV connector": config.kv_transfer_config,
        "an encoder cache connector": config.ec_transfer_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
        ),
        "micro-batches": parallel.use_ubatching,
        "several hosts": parallel.nnodes > 1,
        "this executor": parallel.distributed_executor_backend not in ("uni", "mp"),
        "a custom scheduler": config.scheduler_config.scheduler_cls,
        "a model that is not a causal decoder": model.is_encoder_decoder or not is_generative,
        "HiSparse": config.attention_config.hisparse_config,
        "ReplaySSM": config.cache_config.use_replayssm or config.cache_config.use_kda_recoverssm,
        "speculation other than MTP": draft and draft.method != "mtp",
        "speculation without async scheduling": (
            draft and not config.scheduler_config.async_scheduling
        ),
    }
    found = [name for name, is_used in features.items() if is_used]
    return f"it was not tested with {' or '.join(found)}" if found else ""


def missing(owner: object, paths: Iterable[str]) -> str:
    """Say which of these dotted attributes vLLM lacks. Empty if none."""
    for path in paths:
        try:
            operator.attrgetter(path)(owner)
        except AttributeError:
            return f"this vLLM's {type(owner).__name__} has no {path}"
    return ""


def announce_refusal(reason: str, config: VllmConfig) -> None:
    log.warning(
        "nanprobe: containment is off, and faults are only recorded: %s.%s",
        reason,
        f" {_CONNECTOR}" if config.kv_transfer_config else "",
    )


def poison_advice(config: VllmConfig, mode: str) -> str:
    """Tell the operator of a server that contains nothing what NaN in its KV cache means."""
    lines = []
    if config.cache_config.enable_prefix_caching:
        lines.append(
            "The KV cache is now poisoned: later requests that share these tokens as a prefix "
            "will fail too. Restart the server to clear it."
        )
        if mode == "off":
            lines.append("With NANPROBE_CONTAIN=retry it cleans itself.")
    if config.kv_transfer_config:
        lines.append("The KV connector may already have saved the bad blocks: clear its store.")
    return " ".join(lines)
