"""A coarse site for each mixer and feed-forward that has no finer one.

It knows nothing of the block but its input, its output and its weights. That names the layer in
any model. The cause stays unknown where the block read something that the site cannot see.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from nanprobe.engines.common.compiled_hooks import BlockWatcher
from nanprobe.engines.vllm import inventory
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import sharding
from nanprobe.engines.vllm.sites.norms import Norms
from nanprobe.engines.vllm.weights import linears
from nanprobe.incident import Role
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations import dense
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.writer.weights import Weight


def watch(plan: Plan, norms: Norms) -> None:
    may_be_sharded = sharding.may_shard_blocks(plan)
    for block in inventory.blocks(plan):
        if _needs_site(plan, block):
            with plan.seam(block.path):
                watcher = _watch_block(plan, block, norms)
                watcher.first_row = sharding.first_row_unless_whole if may_be_sharded else None


def _needs_site(plan: Plan, block: inventory.Block) -> bool:
    """Whether no site sees this block's work, and no seam has said why none can."""
    if block.decoder_layer is None or isinstance(block.module, inventory.LooseLayers):
        return False
    prefix = f"{block.path}."
    inside = [site for site in plan.sites if f"{site.name}.".startswith(prefix)]
    if block.cores:  # a projection's site or an indexer's does not see the core's result
        inside = [each for each in inside if each.operation not in dense.OPERATIONS]
        inside = [each for each in inside if each.operation.operand("output").role is Role.OUTPUT]
    return not (inside or any(f"{gap.site}.".startswith(prefix) for gap in plan.gaps))


def _watch_block(plan: Plan, block: inventory.Block, norms: Norms) -> BlockWatcher:
    from vllm.model_executor.layers.linear import LinearBase

    module, parallel = block.module, plan.config.parallel_config
    has_experts = bool(block.cores) and not block.is_mixer
    # Among experts, such a layer ends only the shared ones.
    ends: list[Any] = [] if has_experts else inventory.closing_layers(module)
    closing = ends[0] if len(ends) == 1 else None
    has_ranks = parallel.tensor_parallel_size > 1
    is_summed = has_ranks and (closing is None or (closing.reduce_results and closing.tp_size > 1))
    is_summed |= has_experts and parallel.data_parallel_size > 1
    layers = (each for each in module.modules() if isinstance(each, LinearBase))
    has_norms = not all(map(linears.is_unquantized, layers)) and norms.watch(block.decoder_layer)

    def weights(snapshot: Snapshot) -> dict[str, Tensor]:
        return linears.parameters(module) | norms.weights(block.decoder_layer, snapshot)

    site = Site(
        block.path,
        dense.MIXER if block.is_mixer else dense.FEED_FORWARD,
        type(module).__name__,
        step_scalars=_rows_with_a_past if block.is_mixer else None,
        value_names=(norms.VALUE, "is_result"),
        weights=weights,
        refine=partial(_name_the_unseen, norms, is_summed),
        finish=_with_masks,
        expects_poison=block.is_mixer,
        group=block.path,
    )
    if closing is not None:
        is_usable = not sharding.may_get_a_shard(plan, closing)
        closing = linears.as_called(closing, module) if is_usable else None
    watcher = BlockWatcher(module, plan.add(site, traced=True), closing)
    watcher.norms, watcher.has_ranks = norms.watcher if has_norms else None, has_ranks
    return watcher


def _rows_with_a_past(batch: StepBatch) -> dict[str, Any]:
    return {"has_a_past": np.repeat(batch.kv_lens > batch.query_lens, batch.query_lens)}


def _name_the_unseen(
    norms: Norms, is_summed: bool, site: Site, snapshot: Snapshot
) -> tuple[Site, Snapshot]:
    """List what else went into the bad rows, so that the block is not blamed for it."""
    site, snapshot = norms.name_input(site, snapshot)
    scalars, omitted = dict(snapshot.scalars), list(snapshot.omitted)
    if scalars.pop("is_result") and is_summed:
        omitted.append("the other ranks' parts of the output")
    if (has_a_past := scalars.pop("has_a_past", None)) is not None:
        rows = slice(snapshot.row_base, snapshot.row_base + snapshot.live_rows)
        # A draft's later passes have other rows than the batch's, and all of them have a past.
        if site.model == "draft" or has_a_past[rows][snapshot.bad_rows or slice(None)].any():
            omitted.append("the cache or state that earlier steps left")
    return site, replace(snapshot, scalars=scalars, omitted=omitted)


def _with_masks(snapshot: Snapshot) -> Snapshot:
    """Allow -Inf in a weight that switches something off with it, as a padded head's sink does."""
    masks = {
        name: replace(saved, masked=True)
        for name, saved in snapshot.with_role(Role.WEIGHT).items()
        if Weight(name, saved.tensor).may_mask
    }
    return replace(snapshot, tensors=snapshot.tensors | masks)
