"""The real `vllm serve`, on a free loopback port."""

import http.client
import json
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rig.faults import Fault
from rig.options import as_flags, engine_options, mode_variables
from rig.process import EngineProcess, Process

_HOST = "127.0.0.1"
_MODEL_NAME = "rig"
_POLL_SECONDS = 0.25
# Room for a prompt just past 8,192 tokens in one step, as a production server has.
_STEP_TOKENS = 8448


class Server(EngineProcess):
    """A context manager. Keywords that it does not know become flags, which `args` overrides.

    While the server starts, `progress` is called with the seconds waited so far.
    """

    def __init__(
        self,
        model: Path | str,
        folder: Path | str,
        *,
        mode: str = "eager",
        gpu: str = "B200",
        env: Mapping[str, str] | None = None,
        faults: Iterable[Fault] = (),
        args: Sequence[str] = (),
        progress: Callable[[float], object] | None = None,
        cache: Path | None = None,
        fake_requests: bool = False,
        timeout: float = 600,
        **options: Any,
    ) -> None:
        self.port = _free_port()
        self.url = f"http://{_HOST}:{self.port}"
        address = {"host": _HOST, "port": self.port, "served_model_name": _MODEL_NAME}
        options = {"max_num_batched_tokens": _STEP_TOKENS, **options}
        flags = as_flags({**engine_options(Path(model), mode, options), **address})
        self._arguments = ["serve", str(model), *flags, *args]
        self._progress = progress
        super().__init__(
            folder,
            env={**mode_variables(mode), **(env or {})},
            faults=faults,
            cache=cache,
            fake_requests=fake_requests,
            timeout=timeout,
            gpu=gpu,
        )

    def complete(
        self, prompt_token_ids: Sequence[int], *, dp_rank: int | None = None, **body: Any
    ) -> tuple[int, Any]:
        """Posts to /v1/completions. The defaults are greedy and four tokens."""
        defaults = {"model": _MODEL_NAME, "temperature": 0, "max_tokens": 4}
        headers = {} if dp_rank is None else {"X-data-parallel-rank": str(dp_rank)}
        body = {**defaults, "prompt": list(prompt_token_ids), **body}
        return self.request("POST", "/v1/completions", body, headers)

    def request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, Any]:
        """Returns the HTTP status and the reply, parsed if it is JSON or a stream of JSON."""
        # Unlike urllib, http.client never consults the proxy variables.
        connection = http.client.HTTPConnection(_HOST, self.port, timeout=self._timeout)
        try:
            payload = None if body is None else json.dumps(body)
            connection.request(
                method, path, payload, {"Content-Type": "application/json", **(headers or {})}
            )
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        kind = response.getheader("Content-Type", "")
        if "event-stream" in kind:
            events = (line.removeprefix("data: ") for line in text.splitlines())
            return response.status, [json.loads(x) for x in events if x.startswith("{")]
        return response.status, json.loads(text) if "json" in kind and text else text

    def _start(self) -> None:
        started = time.monotonic()
        self._spawn(["vllm.entrypoints.cli.main", *self._arguments])
        while not self._is_ready():
            waited = time.monotonic() - started
            if self._has_exited():
                raise self._failure("the server exited while starting")
            if waited > self._timeout:
                raise self._failure(f"the server was not ready in {self._timeout} s")
            if self._progress is not None:
                self._progress(waited)
            time.sleep(_POLL_SECONDS)

    def _is_ready(self) -> bool:
        # vLLM may listen long before it answers, so the timeout has to be short.
        connection = http.client.HTTPConnection(_HOST, self.port, timeout=1)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
        except OSError:
            return False
        finally:
            connection.close()

    def _ask_to_stop(self, process: Process) -> None:
        process.terminate()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])
