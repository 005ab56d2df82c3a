"""What each way of placing the probes adds to a decode step. It needs an NVIDIA GPU."""

import functools
import math
from collections.abc import Callable, Iterator

import torch

from bench.designs.step import Sizes, Step
from bench.figures import Row, figure, paired
from bench.gpu.graphs import graphed, holding, stopwatch
from nanprobe.device.ledger import read_hits
from nanprobe.device.link import HostLink

_TARGET_MICROSECONDS = 50  # at batch 1, which leaves 30 of an 8 ms step's 1% for all else
_Run = Callable[[], object]


def rows() -> Iterator[Row]:
    if not torch.cuda.is_available():
        yield Row("GPU time that each design adds to a decode step", None)
        return
    can_overlap = not torch.version.hip and torch.cuda.get_device_capability() >= (9, 0)
    yield from on(torch.device("cuda", torch.cuda.current_device()), Sizes(), can_overlap)


def on(device: torch.device, sizes: Sizes, can_overlap: bool) -> Iterator[Row]:
    for batch in sizes.batches:
        for overlaps in (True, False) if can_overlap else (False,):
            step = Step(device, sizes, batch, overlaps)
            _check(step, batch)
            untraced = graphed(step.untraced)
            designs = _designs(step)
            runs = {name: _begun(step, replay) for name, replay in designs.items()}
            runs |= _other_costs(step, untraced, sizes.shapes.vocabulary, batch)
            watches = {
                name: stopwatch(run, device) for name, run in (runs | {"": untraced}).items()
            }
            times = paired(watches, sizes.seconds)
            base = times.pop("")
            setting = f"Batch {batch}, {'with' if overlaps else 'without'} PDL in the model"
            yield Row(f"{setting}: the untraced step", figure(base, "ms"))
            for name, each in times.items():
                added = figure((a - b for a, b in zip(each, base, strict=True)), "µs")
                target = _TARGET_MICROSECONDS if batch == 1 and name in designs else None
                yield Row(f"{setting}: {name}", added, target)


def _designs(step: Step) -> dict[str, _Run]:
    return {
        "a probe at each site": graphed(step.inline),
        "one probe a layer": graphed(step.once_a_layer),
        "probes on a fork that joins one kernel later": graphed(lambda: step.forked(True)),
        "probes on a fork that joins at the end": graphed(lambda: step.forked(False)),
        "operands held and scanned together": holding(step.inline, step.buffers),
    }


def _other_costs(step: Step, untraced: _Run, vocabulary: int, batch: int) -> dict[str, _Run]:
    ledger = step.buffers.ledger
    link = HostLink(ledger.device)
    slot, page, event = (
        ledger.clone(),
        link.host_buffer(len(ledger), ledger.dtype),
        link.new_event(),
    )

    def read_back() -> None:
        link.hold(ledger, slot)
        link.send(slot, page, event)

    def filtered(candidate: int) -> _Run:
        logits = torch.full((batch, vocabulary), -math.inf, device=ledger.device)
        logits[:, candidate] = 0
        return _begun(step, untraced, lambda: step.logits.probe({"logits": logits}))

    return {
        "nothing, which shows the noise": untraced,
        "`begin` alone": _begun(step, untraced),
        "`begin` and the ledger's copy": _begun(step, untraced, read_back),
        "an empty kernel at each site": _begun(step, graphed(step.empty_kernels)),
        "a probe at each site while a ticket is out": _begun(step, graphed(step.inline), ticket=1),
        "a probe at each site with one NaN request": _begun(
            step, graphed(lambda: step.inline(step.spoilt))
        ),
        "held operands with one NaN request": _begun(
            step, holding(lambda: step.inline(step.spoilt), step.buffers)
        ),
        "logits whose only candidate is the first": filtered(0),
        "logits whose only candidate is the last": filtered(-1),
    }


def _begun(step: Step, *runs: _Run, ticket: int = 0) -> _Run:
    def whole() -> None:
        step.begin(ticket)
        for run in runs:
            run()

    return whole


def _check(step: Step, batch: int) -> None:
    """A probe that started too early, or scanned nothing, would also be fast."""
    forward = functools.partial(step.inline, step.spoilt)
    for replay in (graphed(forward), holding(forward, step.buffers)):
        _begun(step, replay)()
        found = read_hits(step.buffers.ledger.cpu().numpy())
        if (hits := [(hit.site, hit.rows.tolist()) for hit in found]) != [(0, [batch // 2])]:
            raise RuntimeError(f"a NaN in row {batch // 2} of every site gave the hits {hits}")
