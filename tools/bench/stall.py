"""How long the serving thread is held up while the writer drains, diagnoses and saves.

On a virtual machine a large flush can pause every process. So it is measured in memory too, and
beside a plain write by another process.
"""

import statistics
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from bench import calls, sites
from bench.figures import Row, figure
from bench.serving import Served, serve
from nanprobe.incident import files

_FULL_ARENA = 3630 * sites.PAGE  # tokens whose pages come to just under 256 MiB
_PATIENCE_SECONDS = 120


class _Round(NamedTuple):
    writing: Served
    control: Served
    seconds: float
    size: int


def rows() -> Iterator[Row]:
    torch.set_num_threads(1)  # as in vLLM's workers
    call = calls.decode(_FULL_ARENA)
    yield cost(call, "disk", None, rounds=5)
    yield cost(call, "tmpfs", "/dev/shm", rounds=5)


def cost(call: calls.Call, medium: str, parent: str | None, rounds: int) -> Row:
    done = [_round(call, parent) for _ in range(rounds)]
    delays = [max(each.writing.steps) - statistics.median(each.writing.steps) for each in done]
    beside = {
        "while `dd` copies it": figure((each.control.longest_wait for each in done), "ms"),
        "the worst step's delay": figure(delays, "ms"),
        "written after": figure((each.seconds for each in done), "s"),
    }
    label = f"Longest stall while {figure([done[0].size], 'MiB')} is written to {medium}"
    return Row(label, figure((each.writing.longest_wait for each in done), "ms"), 5, beside=beside)


def _round(call: calls.Call, parent: str | None) -> _Round:
    # As many sites and steps as a real timeline holds.
    others = [sites.moe(layer) for layer in range(6 * sites.Shapes().layers)]
    with calls.tracing([call.site, *others], parent) as tracer:
        for _ in range(256):
            tracer.begin(call.batch())
        call.spoilt().probe()  # the copy is the device's work, so it is not counted here
        tracer.end()
        started = time.monotonic()
        limit = started + _PATIENCE_SECONDS
        writing = serve(tracer, call, lambda _: bool(tracer.incidents) or time.monotonic() > limit)
        seconds, path = time.monotonic() - started, tracer.incidents[0] / files.SNAPSHOT
        command = ["dd", f"if={path}", f"of={path}.copy", "bs=4M", "conv=fsync", "status=none"]
        with subprocess.Popen(command) as copying:
            control = serve(tracer, call, lambda _: copying.poll() is not None)
        return _Round(writing, control, seconds, path.stat().st_size)
