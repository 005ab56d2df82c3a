"""What containment adds to a healthy step on the host, in the worker and in the scheduler."""

import time
from typing import Any
from unittest import mock

from bench.engine import recording
from bench.figures import paired
from nanprobe.engines.vllm import contain

_STEPS = 256


def time_step(llm: Any, requests: int) -> list[float]:
    """Plays one real decode step's calls through containment's wrappers alone, in seconds."""
    [worker] = llm.collective_rpc(lambda worker: worker)
    step, tracer = _record(llm, worker.model_runner, requests), worker.nanprobe_tracer
    tracer.flush(60)
    page = tracer.background.readback._free[0]
    page.words[:] = 0

    def sample(is_contained: bool) -> float:
        started = time.thread_time()
        for _ in range(_STEPS):
            step.play(is_contained)
        return (time.thread_time() - started) / _STEPS

    # The step is closed with containment or without, so that does not count.
    with mock.patch.multiple(tracer, _open=(mock.Mock(batch=None), page), end=lambda: None):
        times = paired({"on": lambda: sample(True), "off": lambda: sample(False)}, 2)
    recording.require_no_failure()
    return [on - off for on, off in zip(*times.values(), strict=True)]


def _record(llm: Any, runner: Any, requests: int) -> recording.Step:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": [5, 6]}] * requests
    sampling = SamplingParams(max_tokens=6, temperature=0)
    calls = recording.record_calls(
        runner, lambda: llm.generate(prompts, sampling, use_tqdm=False), _is_containments
    )
    starts = [at for at, call in enumerate(calls) if call.find("schedule")]
    step = calls[starts[3] : starts[4]]
    names = [each.wrapper.__name__ for call in step for each in (call, *call.inner)]
    if len(names) != 6:
        raise RuntimeError(f"a step has other calls than expected: {names}")
    return recording.Step(runner, step)


def _is_containments(wrapper: Any) -> bool:
    held = (cell.cell_contents for cell in wrapper.__closure__)
    return any(str(getattr(x, "__module__", "")).startswith(contain.__name__) for x in held)
