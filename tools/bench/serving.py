"""A serving thread that shows how long it was kept waiting, for the GIL or for a core."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from bench.calls import Call
from nanprobe.tracer.tracer import Tracer

# A step of a real server gives up the GIL at each small torch call, and while the GPU works.
_TORCH_CALLS, _DEVICE_SECONDS = 100, 0.002


@dataclass
class Served:
    steps: list[float] = field(default_factory=list)  # seconds, the wait for the device aside
    longest_wait: float = 0.0  # at any one call


def serve(tracer: Tracer, call: Call, is_done: Callable[[Served], bool]) -> Served:
    served, counter = Served(), torch.zeros(1)
    actions: list[tuple[Callable[[], object], float]] = [
        (lambda: tracer.begin(call.batch()), 0.0),
        *[(counter.neg_, 0.0)] * _TORCH_CALLS,
        (call.probe, 0.0),
        (tracer.end, 0.0),
        (lambda: time.sleep(_DEVICE_SECONDS), _DEVICE_SECONDS),
    ]
    now = time.perf_counter()
    while not is_done(served):
        started = now
        for action, expected in actions:
            action()
            before, now = now, time.perf_counter()
            served.longest_wait = max(served.longest_wait, now - before - expected)
        served.steps.append(now - started - _DEVICE_SECONDS)
    return served
