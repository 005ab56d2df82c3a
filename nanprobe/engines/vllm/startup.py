"""Finds a worker's sites and starts its tracer.

This runs right after `load_model`: weights are final, nothing is compiled yet, and memory taken
now lies outside the sleep pool and is counted before vLLM sizes its KV cache.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nanprobe.device.link import Link
from nanprobe.engines.vllm import (
    attention,
    batch,
    compile_cache,
    deep,
    draft,
    embeddings,
    inventory,
    lifecycle,
    logits,
    mlp,
    moe,
    weight_check,
)
from nanprobe.engines.vllm.identity import identify
from nanprobe.engines.vllm.older import draft_v1, runner_v1
from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.errors import NanprobeError, log
from nanprobe.settings import Settings
from nanprobe.tracer.tracer import Tracer

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_START_SECONDS = 10.0


def start(worker: Worker, settings: Settings) -> Tracer | None:
    """Returns None, with the reason in the log, if the server has to go on untraced."""
    plan = None
    try:
        plan = Plan(worker)
        return _start(worker, plan, settings)
    except Exception as error:
        for site in plan.sites if plan else ():
            site.bind(-1, None)
        is_bug = not isinstance(error, NanprobeError)
        log.error("nanprobe: tracing is off, and nothing is watched: %s", error, exc_info=is_bug)
        return None
    finally:
        if plan:  # also after a failure: the hooks stay in the graph, though they probe nothing
            compile_cache.separate(plan, settings)


def _start(worker: Worker, plan: Plan, settings: Settings) -> Tracer:
    plan.seams.require_steps()
    compile_cache.separate_startup_plan(settings)
    with plan.seam("input_embeddings"):
        embeddings.watch(plan)
    if settings.level != "light":
        _watch_layers(plan, settings.level)
    logits.watch(plan)
    with plan.seam("the draft model"):
        (draft_v1 if runner_v1.is_present(plan.runner) else draft).watch(plan)
    identity = identify(worker, settings)
    rows = batch.row_capacities(plan.runner)
    assert worker.device is not None
    tracer = Tracer(settings, Link(worker.device), plan.sites, rows, identity, plan.gaps)
    try:
        _follow(worker, plan, tracer, settings, identity.rank)
    except Exception:
        tracer.close(0, leaves_heartbeat=False)
        raise
    return tracer


def _follow(worker: Worker, plan: Plan, tracer: Tracer, settings: Settings, rank: int) -> None:
    plan.skip = tracer.coverage.add_gap
    batch.follow_steps(plan, tracer)
    batch.confirm_steps(worker, tracer)
    lifecycle.follow(worker, tracer)
    weight_check.follow(worker, tracer.note)

    def on_warm(*_: Any) -> None:
        if plan.is_serving:
            return
        tracer.check_warm_up()
        plan.is_serving = True
        tracer.note("warm_up")
        tracer.idle("warm_up")
        for look_at_cache in plan.cache_checks:
            look_at_cache()
        tracer.flush(_START_SECONDS)  # before vLLM resizes the cache under those scans
        log.info(
            "nanprobe: tracing is on at level %s on rank %d: %d sites, %d unwatched. "
            "Incidents go to %s",
            settings.level,
            rank,
            len(plan.sites),
            len(tracer.coverage.unwatched()),
            settings.dir,
        )

    observe(worker, "compile_or_warm_up_model", after=on_warm)


def _watch_layers(plan: Plan, level: str) -> None:
    parallel = plan.config.parallel_config
    if parallel.use_ubatching:
        plan.skip("the layers", "micro-batches run them twice in a step, on other rows")
    elif parallel.prefill_context_parallel_size > 1:
        plan.skip("the layers", "prefill context parallelism spreads their rows over ranks")
    elif plan.config.cache_config.kv_sharing_fast_prefill:
        plan.skip("the layers", "with fast prefill, the later ones run on other rows")
    else:
        with plan.seam("attention"):
            attention.watch(plan)
        with plan.seam("MoE"):
            moe.watch(plan, gathers_deferred=level == "deep")
        with plan.seam("dense layers"):
            _watch_dense_layers(plan, level)
        with plan.seam("the list of layers"):
            inventory.list_gaps(plan)


def _watch_dense_layers(plan: Plan, level: str) -> None:
    reason = "sequence parallelism spreads their rows over ranks"
    # Up to vLLM 0.31 that pass shards the residual, and a probe would sit inside its pattern.
    if getattr(plan.config.compilation_config.pass_config, "enable_sp", False):
        for block in inventory.blocks(plan):
            plan.skip(block.path, reason)
    elif level != "deep":
        mlp.watch(plan)
    elif deep.has_whole_rows(plan):
        deep.watch(plan)
    else:
        plan.skip("the submodules", reason)
        mlp.watch(plan)
