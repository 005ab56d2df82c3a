"""How long the serving thread is held up while the writer drains, diagnoses and saves."""

import statistics
import time
from collections.abc import Iterator

import torch

from bench import calls, sites
from bench.figures import Row, figure
from bench.serving import Served, serve
from nanprobe.incident import files

_FULL_ARENA = 3630 * sites.PAGE  # tokens whose pages come to just under 256 MiB
_PATIENCE_SECONDS = 120


def rows() -> Iterator[Row]:
    torch.set_num_threads(1)  # as in vLLM's workers
    yield cost(_FULL_ARENA, 7)


def cost(kv_len: int, rounds: int) -> Row:
    call = calls.decode(kv_len)
    writing, quiet, seconds, sizes = zip(*(_round(call) for _ in range(rounds)), strict=True)
    delays = [max(each.steps) - statistics.median(each.steps) for each in writing]
    beside = {
        "with no incident": figure((each.longest_wait for each in quiet), "ms"),
        "the worst step's delay": figure(delays, "ms"),
        "on disk after": figure(seconds, "s"),
    }
    label = f"Serving thread's longest stall while {figure(sizes, 'MiB').short} is written"
    return Row(label, figure((each.longest_wait for each in writing), "ms"), 5, beside=beside)


def _round(call: calls.Call) -> tuple[Served, Served, float, int]:
    # As many sites and steps as a real timeline holds.
    others = [sites.moe(layer) for layer in range(6 * sites.Shapes().layers)]
    with calls.tracing([call.site, *others]) as tracer:
        quiet = serve(tracer, call, lambda served: len(served.steps) >= 256)
        tracer.begin(call.batch())
        call.spoilt().probe()  # the copy is the device's work, so it is not counted here
        tracer.end()
        started = time.monotonic()
        deadline = started + _PATIENCE_SECONDS
        writing = serve(
            tracer, call, lambda _: bool(tracer.incidents) or time.monotonic() > deadline
        )
        size = (tracer.incidents[0] / files.SNAPSHOT).stat().st_size
        return writing, quiet, time.monotonic() - started, size
