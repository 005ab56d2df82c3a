"""Tells the tracer where a step begins and ends, and who is in it."""

from typing import Any

from torch import Tensor

from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.tracer import Tracer


def row_capacities(runner: Any) -> list[int]:
    return [runner.max_num_tokens, runner.max_num_tokens, runner.max_num_reqs]


def follow_steps(plan: Plan, tracer: Tracer) -> None:
    runner, is_last_stage = plan.runner, plan.seams.is_last_stage()
    # The host counts draft tokens that the device may since have rejected.
    is_speculative = getattr(plan.config, "speculative_config", None) is not None

    def begin(batch: StepBatch, seq_lens: Tensor) -> None:
        # Warm-up sends made-up requests down this same path.
        if plan.is_serving:
            plan.batch = batch
            exact = seq_lens[: len(batch.request_ids)] if is_speculative else None
            tracer.begin(batch, plan.seams.mapped_blocks(), exact)

    def end_unless_sampling_follows() -> None:
        if runner.execute_model_state is None or not is_last_stage:
            tracer.end()

    def idle(*_: Any, **__: Any) -> None:
        if plan.is_serving:
            plan.batch = None
            tracer.idle()

    plan.seams.on_step(begin)
    observe(runner, "execute_model", always=end_unless_sampling_follows)
    observe(runner, "sample_tokens", always=tracer.end)
    if hasattr(runner, "pool"):
        observe(runner, "pool", always=tracer.end)
    observe(runner, "_dummy_run", before=idle, always=tracer.end)
    observe(runner, "capture_model", before=idle, always=tracer.end)
