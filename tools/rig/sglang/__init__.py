"""Runs SGLang's CUDA code path on a CPU, with planted faults. See docs/internals/rig.md.

Importing this package does not import SGLang. Its other modules run in the server's processes.
"""

import os
import pickle
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]

from rig.environment import FOLDER
from rig.faults import Fault
from rig.http_engine import HOST, HttpEngine, free_port

T = TypeVar("T")
CALL = "call"  # the file through which `on_ranks` reaches them
_FLAGS = (
    *("--attention-backend", "flashinfer", "--sampling-backend", "pytorch"),
    *("--skip-server-warmup", "--disable-flashinfer-autotune", "--disable-custom-all-reduce"),
    *("--max-total-tokens", "4096", "--context-length", "2048", "--max-running-requests", "8"),
    *("--chunked-prefill-size", "64", "--random-seed", "0", "--enable-metrics"),
    *("--grammar-backend", "none"),  # which cannot read the rig's tokenizer
)
_VARIABLES = {
    "SGLANG_HOST_IP": HOST,  # or SGLang finds its address by connecting to a public one
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "SGLANG_RUST_BUILD_MODE": "never",
    "KT_FORCE_SYNC_SUBMIT": "1",  # kt-kernel then needs no callback from a CUDA stream
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": str(Path(__file__).parents[2]),
}


def environment(folder: Path) -> dict[str, str]:
    """The variables of a process on this rig. Its home is its folder, and so are its caches."""
    return {"PATH": os.environ["PATH"], "HOME": str(folder), FOLDER: str(folder), **_VARIABLES}


class Server(HttpEngine):
    """The real `python -m sglang.launch_server`. `args` follow the rig's flags, and so win."""

    _ready_path = "/model_info"

    def __init__(
        self,
        model: Path,
        folder: Path,
        args: Sequence[str] = (),
        *,
        env: Mapping[str, str] | None = None,
        faults: Iterable[Fault] = (),
    ) -> None:
        self.port, self._key = free_port(), secrets.token_hex()
        address = "--host", HOST, "--port", str(self.port), "--nccl-port", str(free_port())
        self._command = ["rig.sglang.launch", "--model-path", str(model), *address, *_FLAGS]
        self._command += ["--admin-api-key", self._key, *args]
        super().__init__(
            folder, env=env, faults=faults, cache=None, fake_requests=False, timeout=300
        )

    def request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, Any]:
        """Asks as the server's administrator, who alone may change its weights."""
        own = {"Authorization": f"Bearer {self._key}"}
        return super().request(method, path, body, {**own, **(headers or {})})

    def generate(self, prompts: Sequence[Sequence[int]], **sampling: Any) -> list[dict[str, Any]]:
        """Posts one batch to /generate. The defaults are greedy and four tokens."""
        options = {"temperature": 0, "max_new_tokens": 4, **sampling}
        body = {"input_ids": prompts, "sampling_params": options, "return_logprob": True}
        status, replies = self.request("POST", "/generate", body)
        if status != 200:
            raise self._failure(f"the server answered {status}: {replies}")
        return list(replies)

    def on_ranks(self, function: Callable[[Any], T], ranks: int = 1) -> list[T]:
        """Returns `function(scheduler)` from each rank. They call it between two steps."""
        (self.folder / CALL).write_bytes(cloudpickle.dumps(function))
        self.request("GET", "/server_info")
        results = [self.folder / f"{CALL}.{rank}" for rank in range(ranks)]
        deadline = time.monotonic() + self._timeout
        while not all(path.exists() for path in results):
            if self._has_exited() or time.monotonic() > deadline:
                raise self._failure("a rank did not answer")
            time.sleep(0.02)
        answers = [pickle.loads(path.read_bytes()) for path in results]
        for path in (self.folder / CALL, *results):
            path.unlink()
        return answers

    def _start(self) -> None:
        super()._start()
        self.generate([[5]], max_new_tokens=1)  # until then, the fork hears no rank's answer

    def _make_environment(self, cache: Path | None, overrides: Mapping[str, str]) -> dict[str, str]:
        return environment(self.folder) | dict(overrides)
