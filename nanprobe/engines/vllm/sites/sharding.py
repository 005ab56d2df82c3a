"""Under sequence parallelism, each tensor rank has its own run of the batch's tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nanprobe.engines.vllm.plan import Plan

if TYPE_CHECKING:
    from vllm.model_executor.layers.linear import LinearBase


def may_get_a_shard(plan: Plan, linear: LinearBase) -> bool:
    """Whether a layer may get a shard of the rows. Its weights must be whole on every rank."""
    return plan.config.parallel_config.tensor_parallel_size > 1 and linear.disable_tp


def may_shard_blocks(plan: Plan) -> bool:
    """Whether the model's own code may hand any block a shard. Each model has its own switch."""
    parallel = plan.config.parallel_config
    switches = (item for _, module in plan.modules() for item in vars(module).items())
    return parallel.tensor_parallel_size > 1 and (
        parallel.use_sequence_parallel_moe
        or any("sequence_parallel" in name and value is True for name, value in switches)
    )


def first_row(rows: int) -> int:
    """Find where this rank's shard starts in the batch."""
    from vllm.distributed import get_tp_group

    return get_tp_group().rank_in_group * rows


def first_row_unless_whole(rows: int) -> int:
    """Like `first_row`, for a layer that may also get the whole batch. A lone row is rank 0's."""
    from vllm.forward_context import get_forward_context

    slots = get_forward_context().slot_mapping  # one for each token of the batch
    tokens = len(next(iter(slots.values()))) if isinstance(slots, dict) and slots else 0
    return 0 if rows > 1 and rows >= tokens else first_row(rows)
