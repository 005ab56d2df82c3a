"""The rows that need a GPU. Only torch, Triton and NumPy are imported."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from bench import sites
from bench.figures import Figure, Row, figure, paired, ratios
from bench.gpu import checks
from bench.gpu.graphs import graphed, stopwatch, tabled
from bench.gpu.stack import Stack
from bench.gpu.watchers import Flags, Probes, Watcher, allocate
from bench.sites import LATENT, PAGE, ROTARY, Shapes
from nanprobe.device import layout

_SCAN = "GPU scan of 8192 by 7168 bf16, share of measured bandwidth"
_STEP_TARGETS = (("standard", 25, 1), ("standard", 8, 1), ("light", 8, 0.3))  # of ms, in %
_STEP = "GPU decode at `{}`, share of a step of {} ms"


@dataclass(frozen=True)
class Sizes:
    shapes: Shapes = field(default_factory=Shapes)
    batches: tuple[int, ...] = (1, 32, 256)
    prefill: int = 8192
    arena_bytes: int = 256 << 20
    seconds: float = 5  # for each comparison


def rows() -> Iterator[Row]:
    if torch.cuda.is_available():
        yield from on(torch.device("cuda", torch.cuda.current_device()), Sizes())
        return
    yield Row(_SCAN, None, at_least=85, unit="%")
    for level, milliseconds, target in _STEP_TARGETS:
        yield Row(_STEP.format(level, milliseconds), None, target, unit="%")
    yield Row("GPU time of a full-arena capture", None)


def on(device: torch.device, sizes: Sizes) -> Iterator[Row]:
    yield Row("GPU checks of the kernels that passed", figure([checks.run(device)]))
    yield _scan(device, sizes)
    stack = Stack(sizes.shapes, device)
    for batch in sizes.batches:
        added, beside = _step(stack, batch, sizes, is_prefill=False)
        for level, milliseconds, target in _STEP_TARGETS:
            share = figure((each / milliseconds * 1e3 for each in added[level]), "%")
            label = f"{_STEP.format(level, milliseconds)}, batch {batch}"
            yield Row(label, share, target, beside=beside if milliseconds == 25 else {})
    added, beside = _step(stack, sizes.prefill, sizes, is_prefill=True)
    label = f"GPU prefill of {sizes.prefill} tokens at `standard`, share of the stack's own step"
    yield Row(label, ratios(added["standard"], added["untraced"], "%"), beside=beside)
    yield _capture(device, sizes)
    yield _launch(device, sizes)


def _scan(device: torch.device, sizes: Sizes) -> Row:
    """Four tensors in turn, so that none is found in the L2 cache."""
    shape = (4, sizes.prefill, sizes.shapes.hidden)
    tensors, site = torch.randn(shape, dtype=torch.bfloat16, device=device), sites.hidden_states()
    buffers, spare = allocate(device, [site], sizes.prefill), torch.empty_like(tensors)
    buffers.begin(1, 1, [sizes.prefill] * layout.SPACES)

    def probe() -> None:
        for each in tensors:
            site.probe({"input": each})

    ways: dict[str, Callable[[], object]] = {
        "probe": probe,
        "`isfinite().all()`": lambda: [each.isfinite().all() for each in tensors],
        "`aminmax`": lambda: [each.aminmax() for each in tensors],
        "read": tensors.view(torch.int32).amax,
        "copy": functools.partial(spare.copy_, tensors),
    }
    runs = {name: stopwatch(graphed(way), device) for name, way in ways.items()}
    times = paired(runs, sizes.seconds)
    # The faster of the two stands for the memory's bandwidth. A copy moves each byte twice.
    fastest = [min(a, b / 2) for a, b in zip(times.pop("read"), times.pop("copy"), strict=True)]
    ours = ratios(fastest, times.pop("probe"), "%")
    beside = {"bandwidth": figure((tensors.nbytes / each for each in fastest), "GB/s")}
    beside |= {name: ratios(fastest, each, "%") for name, each in times.items()}
    return Row(_SCAN, ours, at_least=85, beside=beside)


def _step(
    stack: Stack, tokens: int, sizes: Sizes, *, is_prefill: bool
) -> tuple[dict[str, list[float]], dict[str, Figure]]:
    """The untraced step's seconds, and those that each way of watching adds to it."""
    watchers = {"untraced": Watcher(), "`isfinite` flags": Flags(stack)}
    probes = functools.partial(Probes, stack, tokens=tokens, is_prefill=is_prefill)
    watchers |= {"standard": probes("standard", holds=not is_prefill), "light": probes("light")}
    if not is_prefill:
        watchers["`inline`"] = probes("standard")
    forward = stack.prefill(tokens) if is_prefill else stack.decode(tokens)
    steps = {
        name: functools.partial(each.step, each.capture(functools.partial(forward, each)))
        for name, each in watchers.items()
    }
    runs = {name: stopwatch(step, stack.device) for name, step in steps.items()}
    times = paired(runs, sizes.seconds)
    for each in watchers.values():
        each.check()
    base = times.pop("untraced")
    added = {name: [a - b for a, b in zip(each, base, strict=True)] for name, each in times.items()}
    beside = {"untraced": figure(base, "ms")}
    beside |= {f"{name} adds": figure(each, "µs") for name, each in added.items()}
    return added | {"untraced": base}, beside


def _capture(device: torch.device, sizes: Sizes) -> Row:
    """A decode whose pages all but fill the arena."""
    heads, width, site = sizes.shapes.heads, LATENT + ROTARY, sites.decode()
    pages = sizes.arena_bytes // (PAGE * width * 2 + 16) - 2
    integers = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    tensors = {
        "output": torch.full((1, heads, LATENT), torch.nan, dtype=torch.bfloat16, device=device),
        "kv_cache": torch.ones(pages + 1, PAGE, width, dtype=torch.bfloat16, device=device),
        "block_table": integers([list(range(1, pages + 1))]),
        "seq_lens": integers([pages * PAGE]),
    }
    buffers, generations = allocate(device, [site], 1, sizes.arena_bytes), itertools.count(1)

    def capture(launch: Callable[[], None]) -> Callable[[], float]:
        def run() -> None:
            buffers.begin(1, next(generations), [1] * layout.SPACES)
            launch()

        return stopwatch(run, device)

    def probe() -> None:
        site.probe(tensors)

    ways = {"inline": capture(probe), "held": capture(tabled(probe, buffers))}
    inline, held = paired(ways, sizes.seconds).values()
    beside = {"held": figure(held, "ms")}
    beside["copied"] = figure([int(buffers.arena[layout.OUT_USED])], "MiB")
    return Row("GPU time of a full-arena capture", figure(inline, "ms"), beside=beside)


def _launch(device: torch.device, sizes: Sizes) -> Row:
    """One row is scanned so soon that the host sets the pace."""
    row, site = torch.ones(1, sizes.shapes.hidden, device=device), sites.hidden_states()
    allocate(device, [site], 1).begin(1, 1, [1] * layout.SPACES)
    launch = stopwatch(lambda: site.probe({"input": row}), device)
    seconds = paired({"": launch}, sizes.seconds)[""]
    return Row("Host time of a GPU launch outside a graph", figure(seconds, "µs"))
