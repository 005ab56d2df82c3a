"""Captures work as a CUDA graph, and times it."""

import time
from collections.abc import Callable

import torch

from nanprobe.device import ops
from nanprobe.device.holding import Rehearsal
from nanprobe.device.ledger import Buffers
from nanprobe.device.link import HostLink
from nanprobe.device.selftest import self_test
from nanprobe.device.table import Table, describe

_SAMPLE_SECONDS = 0.03  # long enough that the one wait for the device does not show


def graphed(run: Callable[[], object]) -> Callable[[], None]:
    run()  # loads the kernels, which a capture may not do
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def holding(run: Callable[[], object], buffers: Buffers) -> Callable[[], None]:
    """As `graphed`, with the sites holding their operands as they do in vLLM's full graphs."""
    self_test(HostLink(buffers.ledger.device), buffers.kernels, holds=True)
    with ops.intercepted((rehearsal := Rehearsal(buffers)).take):
        run()
    holder, graph = rehearsal.finish(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), ops.intercepted(holder.take):
        run()
        holder.finish()
    if not holder.held:
        raise RuntimeError("no site holds its operands")
    for table in holder.tables:
        table.fill()
    vars(graph)["tables"] = holder.tables  # which must live as long as it does
    return graph.replay


def tabled(run: Callable[[], object], buffers: Buffers) -> Callable[[], None]:
    """Puts every launch of `run` in one table, and gives its scan. The operands must stay."""
    launches = []

    def take(tensors: list[torch.Tensor], codes: list[int], call: list[int]) -> bool:
        launches.append(describe(tensors, codes, call, buffers.arena.nbytes)[0])
        return True

    with ops.intercepted(take):
        run()
    table = Table(buffers, launches)
    table.scan(launches)  # which does nothing yet
    table.fill()
    return lambda: table.scan(launches)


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
