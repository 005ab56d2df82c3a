"""Follows the life of one rank: its start, its steps' ends, changes of weights, and its exit.

SGLang binds many of its methods while it starts, so these hooks are on its classes. A process has
one scheduler, and so at most one tracer.
"""

from __future__ import annotations

import atexit
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nanprobe.engines.common.patching import observe
from nanprobe.engines.sglang import startup
from nanprobe.engines.sglang.steps import Steps
from nanprobe.errors import log
from nanprobe.settings import Settings

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner

_SHUTDOWN_SECONDS = 10.0
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater"
# Each of these unmaps or rewrites weights that the writer may be about to read.
_WEIGHT_EVENTS = {
    "release_memory_occupation": "sleep",
    "resume_memory_occupation": "wake_up",
    **dict.fromkeys(("begin_weight_update", "end_weight_update"), "weight_reload"),
    **dict.fromkeys(("update_weights_from_disk", "update_weights_from_ipc"), "weight_reload"),
    # These come in chunks, and there are too many to note each.
    **dict.fromkeys(("update_weights_from_tensor", "update_weights_from_distributed")),
    **dict.fromkeys(("plugin_weight_update", "check_weights")),
}


class Rank:
    def __init__(self, settings: Settings, problem: str) -> None:
        self._settings, self._problem = settings, problem
        self._has_started = False
        self._steps: Steps | None = None

    def follow(self, scheduler: type[Scheduler]) -> None:
        from sglang.srt.model_executor.model_runner import ModelRunner

        # The weights are then loaded, and what nanprobe allocates counts when the pool is sized.
        if hasattr(ModelRunner, "alloc_memory_pool"):
            observe(ModelRunner, "initialize", after=lambda _, runner: self._start(runner))
        else:  # in the fork, `initialize` goes on to make the pool and the graphs
            observe(ModelRunner, "init_memory_pool", before=self._start)
        observe(scheduler, "init_model_worker", after=self._serve)
        observe(scheduler, "run_batch", before=self._note_batch, after=self._confirm)
        updater = getattr(sys.modules.get(_UPDATER), "SchedulerWeightUpdaterManager", scheduler)
        for method, event in _WEIGHT_EVENTS.items():
            if hasattr(updater, method):
                observe(updater, method, before=functools.partial(self._change, event, method))
        # An exception leaves one of these before the scheduler has its parent kill every rank.
        for loop in (name for name in dir(scheduler) if name.startswith("event_loop_")):
            observe(scheduler, loop, always=self._flush)

    def _start(self, runner: ModelRunner, *_: Any, **__: Any) -> None:
        if runner.is_draft_worker or self._has_started:
            return
        self._has_started = True
        if not self._problem:
            self._steps, self._problem = startup.start(runner, self._settings)
        close: Callable[[], None]
        if self._steps:
            close = functools.partial(self._steps.tracer.close, _SHUTDOWN_SECONDS)
        else:
            close = startup.report_blind(runner, self._settings)
        atexit.register(close)

    def _serve(self, _: None, scheduler: Scheduler) -> None:
        """Speak at the end of the start-up, where an operator looks."""
        if self._steps:
            vars(scheduler)["nanprobe_tracer"] = self._steps.tracer
            self._steps.serve(scheduler.tp_worker)
            return
        if not self._has_started:
            atexit.register(startup.report_blind(None, self._settings))
        problem = self._problem or "this SGLang loaded its model in a way that is not known"
        log.error("nanprobe: this worker is blind, and nothing is watched: %s", problem)

    def _note_batch(self, _: Scheduler, batch: Any, *__: Any, **___: Any) -> None:
        if self._steps:
            self._steps.requests = batch.reqs

    def _confirm(self, _: Any, __: Scheduler, batch: Any, *___: Any, **____: Any) -> None:
        """This must notice when the hooks on the runner break, so it relies on none of them."""
        if self._steps and batch.reqs and batch.forward_mode.name not in ("IDLE", "PREBUILT"):
            self._steps.tracer.confirm_step()

    def _change(self, event: str | None, method: str, *_: Any, **__: Any) -> None:
        if self._steps:
            self._steps.tracer.weights_will_change(event, method)

    def _flush(self) -> None:
        if self._steps:
            self._steps.tracer.flush(_SHUTDOWN_SECONDS)
