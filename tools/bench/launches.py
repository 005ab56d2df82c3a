"""What launches cost, with no GPU: the compiled kernels' instructions, and the host's time."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import torch
from torch import Tensor

from bench import sites
from bench.figures import Row, figure, paired, ratios
from bench.gpu.graphs import tabled
from bench.sites import LATENT, NOPE, PAGE, ROTARY, VALUE, Shapes
from nanprobe.device import kernels, layout, ops
from nanprobe.device.holding import Rehearsal
from nanprobe.device.kernels.launcher import Launcher
from nanprobe.device.ledger import Buffers, read_hits
from nanprobe.device.link import HostLink
from nanprobe.device.selftest import self_test
from nanprobe.operations.attention import KV_WRITE
from nanprobe.tracer.site import Site
from ptxsim import driver
from ptxsim.probe import Simulation, simulate

_BATCH, _PREFILL, _CAPABILITY = 32, 200, 90
_SHAPES = Shapes()
_LAUNCHES = {1: 12, 32: 24, 256: None}  # the targets, by batch
_OUTSIDE_THE_GRAPH = 5  # as the group `engine` counts them


def rows(seconds: float = 5) -> Iterator[Row]:
    with simulate(_CAPABILITY) as simulation:
        yield from _decode_rows(simulation)
        yield _logits_row(simulation)
    yield _host_row(simulation, seconds)
    yield from _kimi_rows()


def _kimi_rows() -> Iterator[Row]:
    """The operands have Kimi's sizes, so the bytes that may be held decide the number of scans."""
    watched = [make(at) for at in range(_SHAPES.layers) for make in (sites.decode, sites.moe)]
    buffers, held = _bound(watched, "torch"), []

    def forward(batch: int) -> None:
        for attention, moe in zip(watched[::2], watched[1::2], strict=True):
            operands = sites.decode_operands(_SHAPES, batch, _ones)
            attention.probe(operands[0])
            moe.probe(operands[1])

    for batch, target in _LAUNCHES.items():
        with ops.intercepted((rehearsal := Rehearsal(buffers)).take):
            forward(batch)
        with ops.intercepted((holder := rehearsal.finish()).take):
            forward(batch)
        held.append(rehearsal.held_bytes + sum(each.words.nbytes for each in holder.tables))
        in_graph = holder.launches - holder.held + 3 * len(holder.tables)
        label = f"Launches in a decode step with Kimi's shapes, batch {batch}"
        beside = {"in the graph": figure([in_graph])}
        yield Row(label, figure([in_graph + _OUTSIDE_THE_GRAPH]), target, beside=beside)
    yield Row(
        "The most device memory that one of those graphs holds", figure([max(held)], "MiB"), 64
    )


def _decode_rows(simulation: Simulation) -> Iterator[Row]:
    """Two layers. The NaN is in every operand of one request, so three of the sites are victims."""
    watched = [make(layer) for layer in range(2) for make in (sites.decode, sites.moe)]
    buffers = _bound([*watched, sites.hidden_states()])
    operands = [each for _ in range(2) for each in sites.decode_operands(_SHAPES, _BATCH, _ones)]
    page = buffers.ledger.clone()
    buffers.set_flags([0] * len(watched) + [layout.WANTED], page, page.numpy())

    def inline() -> int:
        counts = []
        for site, tensors in zip(watched, operands, strict=True):
            site.probe(tensors)
            counts.append(simulation.kernels["probe"].instructions)
        return max(counts)

    scan = tabled(inline, buffers)

    def held() -> int:
        scan()
        return max(simulation.kernels[name].instructions for name in ("scan", "blame", "copy"))

    def count(hits: int, ticket: int = 0) -> list[float]:
        counts = []
        for way in (inline, held):
            buffers.begin(1, 0, [_BATCH] * layout.SPACES, ticket=ticket)  # the arena is taken
            counts.append(float(way()))
            if len(read_hits(buffers.ledger.numpy())) != hits:
                raise RuntimeError(f"the step did not have {hits} hits")
        return counts

    healthy, waiting = count(0), count(0, ticket=1)
    for tensors in operands:
        for name in tensors.keys() & sites.SCANNED:
            tensors[name][_BATCH // 2] = math.nan
    cases = {
        f"one request of {_BATCH} is NaN": (count(1), 2),
        "an audit waits for another site": (waiting, 1.05),
    }
    for case, (counts, target) in cases.items():
        for way, found, base in zip(("inline", "held"), counts, healthy, strict=True):
            label = f"The busiest program's instructions while {case}, {way}"
            yield Row(label, ratios([found], [base]), target, beside={"healthy": figure([base])})


def _logits_row(simulation: Simulation) -> Row:
    site = sites.logits()
    buffers, counts = _bound([site]), []
    raw = torch.randn(1, _SHAPES.vocabulary)
    filtered = torch.full_like(raw, -math.inf)
    filtered[0, -1] = 0
    for logits in (filtered, raw):
        buffers.begin(1, 1, [1] * layout.SPACES)
        site.probe({"logits": logits})
        counts.append([float(simulation.kernels["probe"].instructions)])
    label = "The busiest program's instructions for a row of logits whose only candidate is last"
    return Row(label, ratios(counts[0], counts[1]), 2, beside={"unfiltered": figure(counts[1])})


def _host_row(simulation: Simulation, seconds: float) -> Row:
    """What each layer launches from Python when eight requests decode and one prefills."""
    heads, tokens = _SHAPES.heads, _PREFILL
    decode = sites.decode_operands(_SHAPES, 8, _ones)[0]
    starts = torch.tensor([0, tokens], dtype=torch.int32)
    prefill = {"output": _ones(tokens, heads, VALUE), "q": _ones(tokens, heads, NOPE + ROTARY)}
    prefill |= {"k": _ones(tokens, heads, NOPE + ROTARY), "v": _ones(tokens, heads, VALUE)}
    prefill |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    write = {"output": _ones(tokens, LATENT + ROTARY), "kv_c": _ones(tokens, LATENT)}
    write |= {"k_pe": _ones(tokens, 1, ROTARY), "null_block": _ones(1, PAGE, LATENT + ROTARY)}
    write["slot_mapping"] = torch.arange(tokens)
    calls = {
        "decode": (sites.decode(), decode, ()),
        "prefill": (sites.prefill(), prefill, (tokens, tokens, 0)),
        "cache write": (Site("", KV_WRITE, ""), write, ()),
    }

    def step(*names: str) -> Callable[[], float]:
        def run() -> float:
            kernels._describe._forms.clear()  # each mixed step has new shapes
            started = time.thread_time()
            for _ in range(_SHAPES.layers):
                for site, tensors, values in map(calls.__getitem__, names):
                    site.probe(tensors, 0, values)
            return time.thread_time() - started

        return run

    with simulate(_CAPABILITY):
        _bound([site for site, _, _ in calls.values()])
        self_test(HostLink(torch.device("cpu")), "triton")
    with _without_a_driver(simulation):
        times = paired({"": step(*calls)} | {name: step(name) for name in calls}, seconds)
    total = figure(times.pop(""), "ms")
    beside = {
        f"one {name}": figure((each / _SHAPES.layers for each in found), "µs")
        for name, found in times.items()
    }
    return Row("Host time of the probes in a mixed step of 61 layers", total, 2, beside=beside)


@contextlib.contextmanager
def _without_a_driver(simulation: Simulation) -> Iterator[None]:
    """Launches go through nanprobe's launcher and Triton's, and then return at once."""
    function = simulation.kernels["probe"].function
    (compiled,) = function.device_caches[0][0].values()
    with (
        driver.active(_CAPABILITY),
        mock.patch.object(compiled, "function", driver.idle_handle()),
        mock.patch.dict(kernels.LAUNCHERS, probe=Launcher(function)),
    ):
        yield


def _bound(watched: Sequence[Site], kernels: str = "triton") -> Buffers:
    buffers = Buffers(torch.device("cpu"), kernels, len(watched), sites.ROW_CAPACITIES, 1 << 20)
    for index, site in enumerate(watched):
        site.bind(index, buffers)
    return buffers


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.bfloat16)
