"""Follows a worker's sleep, wake-up, changes of weights and shutdown."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nanprobe.engines.common.patching import observe
from nanprobe.tracer.tracer import Tracer

if TYPE_CHECKING:
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.v1.worker.gpu_worker import Worker

_SHUTDOWN_SECONDS = 10.0
# Each of these unmaps or rewrites weights that the writer may be about to read.
_WEIGHT_EVENTS = {
    "sleep": "sleep",
    "discard": "sleep",
    "wake_up": "wake_up",
    "reload_weights": "weight_reload",
    "reset_weights": "weight_reload",
    "start_weight_update": "weight_reload",
    "finish_weight_update": "weight_reload",
    "elastic_ep_execute": "expert_rebalance",
}


def follow(worker: Worker, tracer: Tracer) -> None:
    def note(event: str, method: str, *_: Any, **__: Any) -> None:
        tracer.weights_will_change(event, method)

    for method, event in _WEIGHT_EVENTS.items():
        if hasattr(worker, method):
            observe(worker, method, before=functools.partial(note, event, method))
    # Steps go on between the chunks of an update. There are too many to note each.
    if hasattr(worker, "update_weights"):
        observe(worker, "update_weights", before=lambda *_, **__: tracer.weights_will_change())
    if balancer := getattr(worker.model_runner, "eplb_state", None):
        _follow_balancer(balancer, tracer)

    at_shutdown(worker, lambda: tracer.close(_SHUTDOWN_SECONDS))


def at_shutdown(worker: Worker, finish: Callable[[], None]) -> None:
    def close() -> None:
        atexit.unregister(close)
        finish()

    observe(worker, "shutdown", before=close)
    atexit.register(close)  # an engine in the caller's own process may never be shut down


def _follow_balancer(balancer: EplbState, tracer: Tracer) -> None:
    def rearranging(*_: Any, **__: Any) -> None:
        tracer.weights_will_change("expert_rebalance", "rearrange")

    def stepping(*_: Any, **__: Any) -> None:
        # An asynchronous rebalance moves a layer's experts at any later step.
        if any(getattr(state, "rebalanced", False) for state in balancer.model_states.values()):
            tracer.weights_will_change()

    observe(balancer, "rearrange", before=rearranging)
    observe(balancer, "step", before=stepping)
