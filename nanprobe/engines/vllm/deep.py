"""The level `deep`: every linear layer and leaf module outside the opaque ops."""

from typing import Any

from nanprobe.engines.vllm import inventory, linears, moe, sharding
from nanprobe.engines.vllm.mlp import OPERANDS
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.traced import ForwardWatcher, GemmWatcher
from nanprobe.errors import log
from nanprobe.tracer import functions
from nanprobe.tracer.site import Site

# These run on rows that are not the batch's tokens, or on another stream.
_OTHER_ROWS = ("kv_b_proj", "shared_expert", "indexer", "lm_head", "logits_processor", "rotary")
_ROUTERS = ("GateLinear", "ReplicatedLinear")


def has_whole_rows(plan: Plan) -> bool:
    """Whether every rank has all of the batch's tokens between the blocks."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    own = (block.module for block in inventory.blocks(plan) if block.decoder_layer is not None)
    last = (each for mlp in own for each in mlp.modules() if isinstance(each, RowParallelLinear))
    is_sharded = any(sharding.may_get_a_shard(plan, each) for each in last)
    return not (is_sharded or plan.config.parallel_config.use_sequence_parallel_moe)


def watch(plan: Plan) -> None:
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.layers.linear import LinearBase

    log.warning("nanprobe: the level deep reads inside fusion patterns, and may slow serving.")
    modules = list(plan.modules())
    runners = {each: found for _, each in modules if (found := moe.runner_of(each)) is not None}
    opaque: list[Any] = [*runners, *(m for _, m in modules if isinstance(m, AttentionLayerBase))]
    inside = {part for each in opaque for part in each.modules()}
    routers = {each.gate for each in runners.values()}
    for path, module in modules:
        if any(name in path for name in _OTHER_ROWS) or (
            module in inside and module not in routers
        ):
            continue
        if isinstance(module, LinearBase) and module not in routers:
            watcher = GemmWatcher(module)
            watcher.site, watcher.holds_input = _site(plan, path, module, "linear"), True
        elif next(module.children(), None) is None and type(module).__name__ != "PPMissingLayer":
            ForwardWatcher(module).site = _site(plan, path, module, "module")


def _site(plan: Plan, path: str, module: Any, kind: str) -> Site:
    site = Site(path, kind, type(module).__name__, "module", OPERANDS)
    if kind == "linear":
        site.backend = linears.kernel_name(module)
        site.operation = "linear" if linears.is_unquantized(module) else "quantized_linear"
        site.scalars = linears.describe(module)
    elif type(module).__name__ in _ROUTERS and linears.is_unquantized(module):
        site.scalars = {"function": {"name": "linear"}}
    else:
        site.scalars = {"function": functions.describe(module)}
    if "embed" not in path:  # far larger than the arena, and only one row of it matters
        site.weights = lambda _: linears.parameters(module)
    return plan.add(site, traced=True)
