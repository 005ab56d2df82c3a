"""What containment adds to a healthy step on the host, in the worker and in the scheduler."""

import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from bench.engine import recording
from bench.figures import paired
from nanprobe import errors
from nanprobe.engines.vllm import contain

_STEPS = 256
_Call = tuple[Any, tuple[Any, ...], dict[str, Any], Any]  # a wrapper, its arguments and its result


def time_step(llm: Any, requests: int) -> list[float]:
    """Plays one real decode step's calls through containment's wrappers alone, in seconds."""
    calls = _record(llm, requests)
    tracer = llm.collective_rpc(lambda worker: worker.nanprobe_tracer)[0]
    tracer.flush(60)
    page = tracer.background.readback._free[0]
    page.words[:] = 0
    step = mock.Mock(batch=None)

    def sample(is_contained: bool) -> float:
        players = [_player(call, is_contained) for call in calls]
        started = time.thread_time()
        for _ in range(_STEPS):
            for play in players:
                play()
        return (time.thread_time() - started) / _STEPS

    # The step is closed with containment or without, so that does not count.
    with mock.patch.multiple(tracer, _open=(step, page), end=lambda: None):
        times = paired({"on": lambda: sample(True), "off": lambda: sample(False)}, 2)
    for wrapper, *_ in calls:
        recording.cell_of(wrapper).cell_contents = wrapper.__wrapped__
    if errors._logged:
        raise RuntimeError(f"these failed, and so took no time: {errors._logged}")
    return [on - off for on, off in zip(*times.values(), strict=True)]


def _player(call: _Call, is_contained: bool) -> Callable[[], Any]:
    wrapper, args, kwargs, result = call

    def stand_in(*_: Any, **__: Any) -> Any:
        return result

    recording.cell_of(wrapper).cell_contents = stand_in
    target = wrapper if is_contained else stand_in
    return lambda: target(*args, **kwargs)


def _record(llm: Any, requests: int) -> list[_Call]:
    from vllm import SamplingParams

    calls: list[_Call] = []

    def recorder(wrapper: Any) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            result = wrapper.__wrapped__(*args, **kwargs)
            calls.append((wrapper, args, kwargs, result))
            return result

        return record

    wrappers = list(filter(_is_containments, recording.wrappers()))
    for wrapper in wrappers:
        recording.cell_of(wrapper).cell_contents = recorder(wrapper)
    prompts = [{"prompt_token_ids": [5, 6]}] * requests
    llm.generate(prompts, SamplingParams(max_tokens=6, temperature=0), use_tqdm=False)
    for wrapper in wrappers:
        recording.cell_of(wrapper).cell_contents = wrapper.__wrapped__
    starts = [at for at, call in enumerate(calls) if call[0].__name__ == "schedule"]
    step = calls[starts[3] : starts[4]]
    if len(step) != 6:
        raise RuntimeError(f"a step has other calls than expected: {[x[0].__name__ for x in step]}")
    return step


def _is_containments(wrapper: Any) -> bool:
    held = (cell.cell_contents for cell in wrapper.__closure__)
    return any(str(getattr(x, "__module__", "")).startswith(contain.__name__) for x in held)
