"""The measurements that run in the engine's process."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any
from unittest import mock

import numpy as np

from bench import variants
from bench.engine import recording
from bench.figures import paired, timed
from bench.sync_guard import SyncGuard
from nanprobe import settings
from nanprobe.device import ops
from nanprobe.engines.vllm import startup
from rig import graphs

# Each sample has four polls, and so one digest of the healthy steps.
_POLLS, _STEPS_PER_POLL = 4, 16


@dataclass(frozen=True)
class Counts:
    launches: int
    in_graph: int
    others_in_graph: int
    syncs: int
    unwarmed: int
    sites: int


def count(llm: Any) -> Counts:
    """A decode step's launches are those that a second token adds to a request."""
    launches, keys = [], set[tuple[str, str]]()
    for tokens in (1, 2):
        with variants.shadow("sm_100") as kernels, SyncGuard() as guard:
            _generate(llm, tokens)
        launches.append(sum(len(kernel.grids) for kernel in kernels.values()))
        keys |= {(name, key) for name, kernel in kernels.items() for key in kernel.by_key}
    if not guard.calls:
        raise RuntimeError("the guard saw none of nanprobe's calls")
    names = graphs.captured[-1].names
    ours = sum(name.startswith("nanprobe::") for name in names)
    warmed = variants.warmed("sm_100")
    return Counts(
        launches=launches[1] - launches[0],
        in_graph=ours + 2 * names.count("nanprobe::scan_held"),  # which is three kernels
        others_in_graph=len(names) - ours,
        syncs=len(guard.syncs),
        unwarmed=sum(key not in warmed[name] for name, key in keys),
        sites=len(_worker(llm).nanprobe_tracer.sites),
    )


def time_bookkeeping(llm: Any, sizes: list[int]) -> dict[int, tuple[list[float], list[float]]]:
    """Seconds in a step, on the serving thread and on the read-back thread, by batch size."""
    step, times = record(llm), {}
    with without_launches(llm) as poll:
        for requests in sizes:
            _resize(step.batch, requests)
            times[requests] = _time_step(step, poll)
    return times


def record(llm: Any) -> recording.Step:
    replays = graphs.counts["replays"]
    step = recording.last_step(_worker(llm).model_runner, lambda: _generate(llm, 2))
    if graphs.counts["replays"] == replays:
        raise RuntimeError("no graph was replayed")
    return step


@contextlib.contextmanager
def without_launches(llm: Any) -> Iterator[Callable[[], bool]]:
    """Every page keeps the last step's ledger. The caller does the read-back thread's work."""
    tracer = _worker(llm).nanprobe_tracer
    readback = tracer.background.readback
    readback.close()
    readback.poll()
    for page in readback._free:
        page.tensor.copy_(tracer.buffers.ledger)
    with (
        mock.patch.multiple(ops, begin=_nothing, watch=_nothing),
        mock.patch.multiple(tracer._link, hold=_nothing, send=_nothing),
    ):
        yield readback.poll
    recording.require_no_failure()


def time_start(worker: Any) -> list[float]:
    """Instruments the model again and again, so nothing else can be measured afterwards."""

    def again() -> None:
        if startup.start(worker, settings.load()) is None:
            raise RuntimeError("the tracer did not start")

    return [timed(again)() for _ in range(3)]


def _resize(batch: Any, requests: int) -> None:
    """Makes vLLM's decode batch that of so many requests, which the rig would need minutes for."""
    for name in (each.name for each in fields(batch)):
        if isinstance(value := getattr(batch, name), np.ndarray):
            is_offsets = name in ("query_start_loc_np", "cu_num_logits_np")
            resized = np.arange(requests + 1) if is_offsets else np.resize(value, requests)
            setattr(batch, name, resized.astype(value.dtype))
    batch.req_ids = [f"request-{place}" for place in range(requests)]
    batch.num_reqs = batch.num_tokens_after_padding = requests


def _time_step(step: recording.Step, poll: Callable[[], bool]) -> tuple[list[float], list[float]]:
    reading: list[float] = []

    def sample(is_traced: bool) -> float:
        serving = polling = 0.0
        for _ in range(_POLLS):
            started = time.thread_time()
            for _ in range(_STEPS_PER_POLL):
                step.play(is_traced)
            served = time.thread_time()
            poll()
            serving, polling = serving + served - started, polling + time.thread_time() - served
        if is_traced:
            reading.append(polling / (_POLLS * _STEPS_PER_POLL))
        return serving / (_POLLS * _STEPS_PER_POLL)

    times = paired({"traced": lambda: sample(True), "bare": lambda: sample(False)}, 2)
    return [traced - bare for traced, bare in zip(*times.values(), strict=True)], reading[1:]


def _generate(llm: Any, tokens: int) -> None:
    """With a filter and logprobs, which take the most scans."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=tokens, top_p=0.9, logprobs=1, seed=0)
    llm.generate([{"prompt_token_ids": [5, 6]}], sampling, use_tqdm=False)


def _worker(llm: Any) -> Any:
    return llm.collective_rpc(lambda worker: worker)[0]


def _nothing(*_: Any) -> None:
    pass
