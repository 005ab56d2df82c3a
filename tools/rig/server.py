"""The real `vllm serve`, on a free loopback port."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rig.faults import Fault
from rig.http_engine import HOST, HttpEngine, free_port
from rig.options import as_flags, engine_options, mode_variables

_MODEL_NAME = "rig"
# Room for a prompt just past 8,192 tokens in one step, as a production server has.
_STEP_TOKENS = 8448


class Server(HttpEngine):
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
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        address = {"host": HOST, "port": self.port, "served_model_name": _MODEL_NAME}
        options = {"max_num_batched_tokens": _STEP_TOKENS, **options}
        flags = as_flags({**engine_options(Path(model), mode, options), **address})
        self._command = ["vllm.entrypoints.cli.main", "serve", str(model), *flags, *args]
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
