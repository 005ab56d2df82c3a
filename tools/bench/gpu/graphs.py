"""Captures work as a CUDA graph, and times it."""

import time
from collections.abc import Callable

import torch

_SAMPLE_SECONDS = 0.03  # long enough that the one wait for the device does not show


def graphed(run: Callable[[], object]) -> Callable[[], None]:
    run()  # loads the kernels, which a capture may not do
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def stopwatch(run: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """Seconds for each run, when the host queues several ahead of the device, as vLLM does."""
    synchronize, repeats = torch.get_device_module(device).synchronize, 1

    def seconds() -> float:
        nonlocal repeats
        synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        synchronize()
        each = (time.perf_counter() - started) / repeats
        repeats = int(_SAMPLE_SECONDS / each) + 1
        return each

    return seconds
