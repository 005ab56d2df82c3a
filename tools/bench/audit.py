"""The time that one audit takes from the serving thread, spread over the default interval."""

import statistics
import time
from collections.abc import Iterator

import torch

from bench import calls
from bench.figures import Row, figure, paired
from bench.serving import serve
from nanprobe.settings import Settings

_AUDITS, _PATIENCE_SECONDS = 3, 60
# The arena also bounds the weights that are read, and bf16 experts are larger than NVFP4 ones.
_BACK_TO_BACK = {"audit": True, "audit_interval": 0, "audit_cpu_share": 1, "arena_size": 512 << 20}


def rows() -> Iterator[Row]:
    torch.set_num_threads(1)  # as in vLLM's workers
    yield cost("attention over 32K tokens", calls.decode(32 << 10))
    yield cost("an MoE layer", calls.moe(32))


def cost(name: str, call: calls.Call, seconds: float = 10) -> Row:
    """Steps with audits one after another, against steps with none."""
    counts: list[int] = []
    cpu_seconds: list[float] = []

    def audited() -> float:
        with calls.tracing([call.site], None, **_BACK_TO_BACK) as tracer:
            auditor, deadline = tracer.background.healthy.auditor, time.time() + _PATIENCE_SECONDS
            assert auditor is not None
            tracer.buffers.arena[: 8 << 20].zero_()  # takes the page faults now
            before = _other_threads()
            steps = serve(
                tracer, call, lambda _: auditor.figures.audits >= _AUDITS or time.time() > deadline
            ).steps
            if auditor.figures.audits < _AUDITS or tracer.incidents:
                raise RuntimeError(f"the audits of {name} did not agree: {auditor.figures}")
            counts.append(len(steps))
            cpu_seconds.append((_other_threads() - before) / _AUDITS)
            return statistics.mean(steps)

    def plain() -> float:
        with calls.tracing([call.site]) as tracer:
            return statistics.mean(serve(tracer, call, lambda done: len(done.steps) >= 100).steps)

    times = paired({"audited": audited, "plain": plain}, seconds)
    lost = [
        (each - base) * steps / _AUDITS
        for each, base, steps in zip(*times.values(), counts[1:], strict=True)
    ]
    beside = {"lost to each audit": figure(lost, "ms")}
    beside["other threads' CPU time"] = figure(cpu_seconds[1:], "ms")
    share = figure((each / Settings().audit_interval for each in lost), "%")
    return Row(f"Audit of {name}, share of step time", share, 1, beside=beside)


def _other_threads() -> float:
    return time.process_time() - time.thread_time()
