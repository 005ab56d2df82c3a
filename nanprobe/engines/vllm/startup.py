"""Finds a worker's sites and starts its tracer.

This runs right after `load_model`: weights are final, nothing is compiled yet, and memory taken
now lies outside the sleep pool and is counted before vLLM sizes its KV cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

from nanprobe.device.link import HostLink
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm import (
    compile_cache,
    draft,
    environment,
    full_graphs,
    inventory,
    lifecycle,
    steps,
)
from nanprobe.engines.vllm.contain import worker as containment
from nanprobe.engines.vllm.older import draft_v1, runner_v1
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import attention, dense, hidden_states, logits, mla, moe, recurrent
from nanprobe.engines.vllm.weights import check
from nanprobe.engines.vllm.weights.adapters import Adapters
from nanprobe.engines.vllm.weights.between import weights_between
from nanprobe.errors import NanprobeError, log
from nanprobe.incident.workers import WorkerState
from nanprobe.settings import Settings
from nanprobe.tracer.identity import Identity
from nanprobe.tracer.monitor import Monitor
from nanprobe.tracer.threads import DiskWatch
from nanprobe.tracer.tracer import Tracer

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_START_SECONDS = 10.0
_LAYER_SEAMS: dict[str, Callable[[Plan], None]] = {
    "attention": attention.watch,
    "MLA": mla.watch,
    "recurrent layers": recurrent.watch,
    "MoE": moe.watch,
    "dense layers": dense.watch,  # and a coarse site for any block that the others have left
    "the list of layers": inventory.list_gaps,  # last, since it lists what has no site
}
_TARGET_ONLY = ("recurrent layers",)  # their states are scanned once, before the target's forward


def start(worker: Worker, settings: Settings) -> Tracer | None:
    """Start tracing. If that fails, log why and return None, so that the server goes on."""
    plan = None
    try:
        plan = Plan(worker, settings)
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
        hidden_states.watch_embeddings(plan)
    if settings.level != "light":
        _watch_layers(plan)
    logits.watch(plan)
    with plan.seam("the draft model"):
        (draft_v1.watch if runner_v1.is_present(plan.runner) else logits.watch_draft)(plan)
    adapters = Adapters(plan)
    with plan.seam("the LoRA adapters"):
        adapters.watch()
    identity = environment.identify(worker, settings)
    rows = steps.row_capacities(plan.runner)
    assert worker.device is not None
    link, between = HostLink(worker.device), functools.partial(weights_between, plan)
    tracer = Tracer(
        settings,
        link,
        plan.sites,
        rows,
        identity,
        plan.gaps,
        weights_between=between,
        search_adapters=adapters.search,
    )
    adapters.note = tracer.note

    def settle(*_: Any) -> None:
        identity.environment.update(environment.details(worker))

    try:
        observe(worker, "compile_or_warm_up_model", before=settle)
        _follow(worker, plan, tracer, settings, identity.rank)
    except Exception:
        tracer.close(0, leaves_heartbeat=False)
        raise
    return tracer


def _follow(worker: Worker, plan: Plan, tracer: Tracer, settings: Settings, rank: int) -> None:
    plan.skip = tracer.coverage.add_gap
    steps.follow_steps(plan, tracer)
    steps.confirm_steps(worker, tracer)
    lifecycle.follow(worker, tracer)
    check.follow(worker, tracer.note)
    containment.follow(worker, plan, tracer)
    full_graphs.follow(worker, plan, tracer)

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


def _watch_layers(plan: Plan) -> None:
    parallel = plan.config.parallel_config
    if parallel.use_ubatching:
        plan.skip("the layers", "micro-batches run them twice in a step, on other rows")
    elif parallel.prefill_context_parallel_size > 1:
        plan.skip("the layers", "prefill context parallelism spreads their rows over ranks")
    elif plan.config.cache_config.kv_sharing_fast_prefill:
        plan.skip("the layers", "with fast prefill, the later ones run on other rows")
    else:
        _run_seams(plan)
        with plan.seam("the draft model's layers"):
            if own := draft.plan_for(plan):
                _run_seams(own, without=_TARGET_ONLY)
                own.join()
                plan.draft = own
        with plan.seam("the list of layers"):
            inventory.list_outsiders(plan)


def _run_seams(plan: Plan, without: Container[str] = ()) -> None:
    for name, watch in _LAYER_SEAMS.items():
        if name not in without:
            with plan.seam(name):
                watch(plan)


def follow_blind(worker: Worker, settings: Settings) -> None:
    """Write a heartbeat that says `blind`, for a worker in which tracing could not start."""
    try:
        identity = environment.identify(worker, settings)
    except Exception:  # which may be why it could not
        identity = Identity({}, getattr(worker, "rank", 0))
    monitor = Monitor(
        settings, DiskWatch(settings.dir), lambda: identity.as_worker(settings, WorkerState.BLIND)
    )
    lifecycle.at_shutdown(worker, lambda: monitor.close(leaves_heartbeat=True))
