"""Dense layers: each MLP at the level `standard`, and every linear layer and leaf at `deep`.

These sites lie in compiled code. A second reader inside one of vLLM's fusion patterns
would stop the match. So an MLP's probe takes the last GEMM's result before its all-reduce. It
never takes the activation, or a norm's output that is about to be quantised.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from nanprobe.engines.common import formulas
from nanprobe.engines.common.compiled_hooks import ForwardWatcher, GemmWatcher
from nanprobe.engines.vllm import inventory
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import blocks, moe, sharding
from nanprobe.engines.vllm.sites.norms import Norms
from nanprobe.engines.vllm.weights import linears
from nanprobe.errors import log
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.dense import GATED_MLP, LINEAR, MLP, MODULE, QUANTIZED_LINEAR
from nanprobe.tracer.site import Site

if TYPE_CHECKING:
    from vllm.model_executor.layers.linear import LinearBase

_LAST_LAYERS = ("down_proj", "fc2", "c_proj", "dense_4h_to_h", "fc_out")
# These run on rows that are not the batch's tokens, or on another stream.
_OTHER_ROWS = ("kv_b_proj", "shared_expert", "indexer", "lm_head", "logits_processor", "rotary")
_ROUTERS = ("GateLinear", "ReplicatedLinear")


def watch(plan: Plan) -> None:
    """Add these sites, and then a coarse one for each block that is left. Call it last."""
    reason, norms = "sequence parallelism spreads their rows over ranks", Norms()
    # Up to vLLM 0.31 that pass shards the residual, and a probe would sit inside its pattern.
    if getattr(plan.config.compilation_config.pass_config, "enable_sp", False):
        for block in inventory.dense_blocks(plan):
            plan.skip(block.path, reason)
        return
    if plan.level != "deep":
        _watch_mlps(plan, norms)
    elif _has_whole_rows(plan):
        _watch_submodules(plan)
    else:
        plan.skip("the submodules", reason)
        _watch_mlps(plan, norms)
    blocks.watch(plan, norms)


def _watch_mlps(plan: Plan, norms: Norms) -> None:
    for block in inventory.dense_blocks(plan):
        if block.decoder_layer is not None and (ends := _first_and_last(block.module)):
            with plan.seam(block.path):
                _watch_mlp(plan, block, norms, *ends)


def _first_and_last(mlp: nn.Module) -> tuple[LinearBase, LinearBase] | None:
    from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

    named = {name: each for name, each in linears.parts(mlp) if isinstance(each, LinearBase)}
    # Not by their order: the Transformers backend adds its fused first layer last.
    last = [
        each
        for name, each in named.items()
        if isinstance(each, RowParallelLinear) or name.startswith(_LAST_LAYERS)
    ]
    others = [each for each in named.values() if each not in last]
    return (others[0], last[0]) if others and len(last) == 1 else None


def _watch_mlp(
    plan: Plan, block: inventory.Block, norms: Norms, first: LinearBase, last: LinearBase
) -> None:
    path, mlp = block.path, block.module
    activation = type(getattr(mlp, "act_fn", None)).__name__
    is_gated = hasattr(mlp, "gate_up_proj") and activation == "SiluAndMul"
    is_plain = linears.is_unquantized(first) and linears.is_unquantized(last)
    scalars = linears.describe(mlp) | {"activation_scale": linears.activation_scale(first)}
    scalars |= linears.structure(mlp)
    scalars["unmodelled"] = ["LoRA adapters"] if plan.config.lora_config else []
    # A quantiser may be fused with the norm before it, so then the site starts at the norm's input.
    has_norms = not linears.is_unquantized(first) and norms.watch(block.decoder_layer)

    def weights(snapshot: Snapshot) -> dict[str, Tensor]:
        return linears.parameters(mlp) | norms.weights(block.decoder_layer, snapshot)

    site = Site(
        path,
        GATED_MLP if is_gated and is_plain else MLP,
        linears.kernel_name(last),
        scalars=scalars,
        value_names=(norms.VALUE,),
        weights=weights,
        refine=norms.name_input,
        group=path,
    )
    down, up = (GemmWatcher(linears.as_called(each, mlp)) for each in (last, first))
    down.site, up.held = plan.add(site, traced=True), down.held
    if sharding.may_get_a_shard(plan, last):
        down.first_row = sharding.first_row_unless_whole
    up.holds_input = has_norms or linears.is_unquantized(first) or not plan.is_compiled
    up.norms = norms.watcher if has_norms else None


def _has_whole_rows(plan: Plan) -> bool:
    """Whether every rank has all of the batch's tokens between the blocks."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    own = (each.module for each in inventory.dense_blocks(plan) if each.decoder_layer is not None)
    last = (each for mlp in own for each in mlp.modules() if isinstance(each, RowParallelLinear))
    is_sharded = any(sharding.may_get_a_shard(plan, each) for each in last)
    return not (is_sharded or plan.config.parallel_config.use_sequence_parallel_moe)


def _watch_submodules(plan: Plan) -> None:
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.layers.linear import LinearBase

    log.warning("nanprobe: the level deep reads inside fusion patterns, and may slow serving.")
    modules = list(plan.modules())
    runners = {each: found for _, each in modules if (found := moe.runner_of(each)) is not None}
    opaque: list[Any] = [*runners, *(m for _, m in modules if isinstance(m, AttentionLayerBase))]
    inside = {part for each in opaque for part in each.modules()}
    routers = {each.gate for each in runners.values()}
    wrappers = {
        inner: each for _, each in modules if (inner := linears.unwrapped(each)) is not each
    }
    for path, module in modules:
        if any(name in path for name in _OTHER_ROWS) or (
            module in inside and module not in routers
        ):
            continue
        if isinstance(module, LinearBase) and module not in routers:
            watcher = GemmWatcher(wrappers.get(module, module))
            watcher.site = _submodule_site(plan, path, module, is_gemm=True)
            watcher.holds_input = True
        elif next(module.children(), None) is None and type(module).__name__ != "PPMissingLayer":
            ForwardWatcher(module).site = _submodule_site(plan, path, module, is_gemm=False)


def _submodule_site(plan: Plan, path: str, module: Any, *, is_gemm: bool) -> Site:
    operation, backend = MODULE, type(module).__name__
    if is_gemm:
        operation = LINEAR if linears.is_unquantized(module) else QUANTIZED_LINEAR
        backend, scalars = linears.kernel_name(module), linears.describe(module)
        scalars |= {"unmodelled": ["LoRA adapters"]} if plan.config.lora_config else {}
    elif backend in _ROUTERS and linears.is_unquantized(module):
        scalars = {"function": {"name": "linear"}}
    else:
        scalars = {"function": formulas.describe(module)}
    # An embedding is far larger than the arena, and only one row of it matters.
    weights = None if "embed" in path else lambda _: linears.parameters(module)
    path = path.removesuffix(".base_layer")
    return plan.add(Site(path, operation, backend, scalars=scalars, weights=weights), traced=True)
