"""The model runner seam: where a step begins and ends, and who is in it."""

import inspect
from typing import Any

import numpy as np

from nanprobe.device.ledger import UNLIMITED
from nanprobe.engines.vllm.blocks import BlockOwners
from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.errors import NanprobeError
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.tracer import Tracer

_SEAMS = ("prepare_inputs", "execute_model", "sample_tokens", "_dummy_run", "capture_model")


def require_seams(runner: Any) -> None:
    """Without steps there are no live rows, so no site would ever see anything."""
    if missing := [name for name in _SEAMS if not inspect.ismethod(getattr(runner, name, None))]:
        raise NanprobeError(f"this vLLM's model runner has no {', '.join(missing)}")


def row_capacities(runner: Any) -> list[int]:
    return [runner.max_num_tokens, runner.max_num_tokens, runner.max_num_reqs]


def follow_steps(plan: Plan, tracer: Tracer) -> None:
    runner = plan.runner
    owners = BlockOwners(runner)
    # The host counts draft tokens that the device may since have rejected.
    is_speculative = getattr(plan.config, "speculative_config", None) is not None

    def begin(batch: Any, scheduler_output: Any, state: Any, shape: Any, *_: Any) -> None:
        # Warm-up sends made-up requests down this same path.
        if plan.is_serving:
            plan.batch = _describe(batch, shape)
            plan.batch.blocks = owners.freeze(batch.idx_mapping_np)
            exact = batch.seq_lens[: batch.num_reqs] if is_speculative else None
            tracer.begin(plan.batch, _mapped_slots(runner), exact)

    def end_unless_sampling_follows() -> None:
        if runner.execute_model_state is None or not runner.is_last_pp_rank:
            tracer.end()

    def idle(*_: Any, **__: Any) -> None:
        if plan.is_serving:
            plan.batch = None
            tracer.idle()

    observe(runner, "prepare_inputs", after=begin)  # which dummy steps do not call
    observe(runner, "execute_model", always=end_unless_sampling_follows)
    observe(runner, "sample_tokens", always=tracer.end)
    if hasattr(runner, "pool"):
        observe(runner, "pool", always=tracer.end)
    observe(runner, "_dummy_run", before=idle, always=tracer.end)
    observe(runner, "capture_model", before=idle, always=tracer.end)


def _describe(batch: Any, shape: Any) -> StepBatch:
    count = batch.num_reqs
    starts = batch.query_start_loc_np[: count + 1].copy()
    lengths = starts[1:] - starts[:-1]
    return StepBatch(
        request_ids=batch.req_ids[:count],
        query_lens=lengths,
        kv_lens=batch.num_computed_tokens_np[:count] + lengths,
        prefilling=batch.is_prefilling_np[:count].copy(),
        padded_tokens=batch.num_tokens_after_padding,
        row_starts=(starts, batch.cu_num_logits_np[: count + 1].copy(), np.arange(count + 1)),
        graph_mode=shape.cg_mode.name.lower(),
    )


def _mapped_slots(runner: Any) -> int:
    """An extensible cache reserves more addresses than it maps, so its shape overstates it."""
    cache = getattr(runner, "extensible_kv_cache", None)
    if cache is None:
        return UNLIMITED
    block_size = min(
        group.kv_cache_spec.block_size for group in runner.kv_cache_config.kv_cache_groups
    )
    return int(cache.num_committed_blocks * block_size)
