"""vLLM's offline `LLM`, in a child process with an environment of its own."""

import pickle
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]

from rig.faults import Fault
from rig.options import engine_options, mode_variables
from rig.process import EngineProcess, Process, RigError

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    """One request's result.

    Attributes:
        id: The request's id as the scheduler and the workers know it.
        logprobs: That of each generated token; empty unless `logprobs` was asked for.
        cached_tokens: Those of the prompt that came from the prefix cache.
    """

    id: str
    token_ids: list[int]
    logprobs: list[float]
    text: str
    finish_reason: str
    cached_tokens: int

    @classmethod
    def of(cls, request_id: str, result: Any) -> "Reply":
        """From vLLM's `RequestOutput`."""
        output = result.outputs[0]
        tokens = list(output.token_ids)
        pairs = () if output.logprobs is None else zip(tokens, output.logprobs, strict=True)
        logprobs = [table[token].logprob for token, table in pairs]
        ending = str(output.finish_reason), result.num_cached_tokens or 0
        return cls(request_id, tokens, logprobs, output.text, *ending)


class Engine(EngineProcess):
    """A context manager. Keywords that it does not know go to `vllm.LLM`."""

    def __init__(
        self,
        model: Path | str,
        folder: Path | str,
        *,
        mode: str = "eager",
        gpu: str = "B200",
        env: Mapping[str, str] | None = None,
        faults: Iterable[Fault] = (),
        cache: Path | None = None,
        fake_requests: bool = False,
        timeout: float = 600,
        **llm_kwargs: Any,
    ) -> None:
        self._options = {"model": str(model), **engine_options(Path(model), mode, llm_kwargs)}
        # With the scheduler in the same process, no step starts until every prompt is queued.
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **mode_variables(mode), **(env or {})}
        super().__init__(
            folder,
            env=env,
            faults=faults,
            cache=cache,
            fake_requests=fake_requests,
            timeout=timeout,
            gpu=gpu,
        )
        self._connection: Connection[Any, Any] | None = None

    def generate(self, prompts: Sequence[Sequence[int]], **sampling_params: Any) -> list[Reply]:
        """Runs the prompts as one batch. The defaults are greedy and four tokens."""
        params = {"temperature": 0, "max_tokens": 4, **sampling_params}
        return self.on_llm(_generate, [list(prompt) for prompt in prompts], params)

    def dummy_step(self) -> None:
        """Runs the step that an idle data-parallel replica runs."""
        self.on_workers(lambda worker: worker.execute_dummy_batch())

    def on_llm(self, fn: Callable[..., T], *args: Any) -> T:
        """Returns `fn(llm, *args)`, called in the engine's process."""
        result: T = self._ask(_pickle_call(fn, args))
        return result

    def on_workers(self, fn: Callable[..., T], *args: Any) -> list[T]:
        """Returns `fn(worker, *args)` from each of vLLM's workers, in rank order."""
        return [pickle.loads(reply) for reply in self.on_llm(_broadcast, _pickle_call(fn, args))]

    def stats(self) -> list[dict[str, Any]]:
        """For each worker, its `captures`, `replays` and `calls` by leaf, since it started."""
        return self.on_workers(lambda worker: worker.rig_stats())

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._spawn(["rig.inside.host"], pass_fds=[theirs.fileno()])
        self._ask(pickle.dumps((sys.path, self._options)))

    def _ask_to_stop(self, process: Process) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _ask(self, request: bytes) -> Any:
        if self._connection is None:
            raise RigError("the engine is not running; start it in a `with` statement")
        deadline = time.monotonic() + self._timeout
        try:
            self._connection.send_bytes(request)
            # Forked workers hold the pipe open, so the child's death need not close it.
            while not self._connection.poll(0.5):
                if self._has_exited():
                    raise EOFError
                if time.monotonic() > deadline:
                    # A late answer would be taken for the answer to the next request.
                    self.stop()
                    raise self._failure(f"the engine gave no answer in {self._timeout} s")
            succeeded, result = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise self._failure("the engine's process died") from None
        if not succeeded:
            raise self._failure(f"the engine raised {result}")
        return result


def _pickle_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    module = sys.modules.get(getattr(fn, "__module__", ""))
    if module is None or not module.__name__.rpartition(".")[2].startswith(("test_", "conftest")):
        return bytes(cloudpickle.dumps((fn, args)))
    # A test module travels by value: importing it in a worker would run all of its set-up.
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps((fn, args)))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _broadcast(llm: Any, call: bytes) -> list[bytes]:
    return list(llm.collective_rpc("rig_call", args=(call,)))


def _generate(llm: Any, prompts: list[list[int]], params: dict[str, Any]) -> list[Reply]:
    from vllm import SamplingParams

    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    ids = llm.enqueue(requests, SamplingParams(**params), use_tqdm=False)
    results = llm.wait_for_completion(use_tqdm=False)
    return [Reply.of(name, result) for name, result in zip(ids, results, strict=True)]
