"""Tells the tracer where a step begins and ends, and who is in it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.tracer.step import StepBatch
from nanprobe.tracer.tracer import Tracer

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker


def row_capacities(runner: GPUModelRunner) -> list[int]:
    parallel, tokens = runner.parallel_config, runner.max_num_tokens
    replicas = parallel.data_parallel_size
    # Sequence parallelism pads each replica's tokens to a multiple of its ranks.
    pooled = replicas * (tokens + parallel.tensor_parallel_size) if replicas > 1 else 0
    return [tokens, tokens, runner.max_num_reqs, pooled]


def follow_steps(plan: Plan, tracer: Tracer) -> None:
    runner, is_last_stage = plan.runner, plan.seams.is_last_stage()
    # The host counts draft tokens that the device may since have rejected.
    is_speculative = plan.config.speculative_config is not None

    def begin(batch: StepBatch, seq_lens: Tensor) -> None:
        # Warm-up sends made-up requests down this same path.
        if plan.is_serving:
            plan.batch = batch
            exact = seq_lens[: len(batch.request_ids)] if is_speculative else None
            tracer.begin(batch, plan.seams.mapped_blocks(), exact)
            plan.step = tracer.step

    def end_unless_sampling_follows() -> None:
        if runner.execute_model_state is None or not is_last_stage:
            tracer.end()

    def idle(*_: Any, **__: Any) -> None:
        if plan.is_serving:
            plan.batch = plan.step = None
            tracer.idle()

    plan.seams.on_step(begin)
    observe(runner, "execute_model", always=end_unless_sampling_follows)
    observe(runner, "sample_tokens", always=tracer.end)
    if hasattr(runner, "pool"):
        observe(runner, "pool", always=tracer.end)
    observe(runner, "_dummy_run", before=idle, always=tracer.end)
    observe(runner, "capture_model", before=idle, always=tracer.end)


def confirm_steps(worker: Worker, tracer: Tracer) -> None:
    """Check that each real forward was traced, by the scheduler's own count of tokens.

    This must notice when the hooks above break, so it relies on none of them, nor on the runner.
    """
    warming_up: list[bool] = []

    def executed(_: Any, scheduler_output: SchedulerOutput, *__: Any, **___: Any) -> None:
        if scheduler_output.total_num_scheduled_tokens and not warming_up:
            tracer.confirm_step()

    def warm_up(*_: Any, **__: Any) -> None:
        warming_up.append(True)

    observe(worker, "compile_or_warm_up_model", before=warm_up, always=warming_up.clear)
    observe(worker, "execute_model", after=executed)
