"""What `Engine` and `Server` share: a child process group, its log, and its faults."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from rig import warm
from rig.environment import FAKE_REQUESTS, GPU, child_environment
from rig.faults import Fault, FaultFolder
from rig.gpus import GPUS

_LOG_TAIL_LINES = 80
_GRACE_SECONDS = 15
_REAP_SECONDS = 1

Process = subprocess.Popen[bytes] | warm.Fork


class RigError(RuntimeError):
    """An engine failed. The message ends with the tail of its log."""


class EngineProcess(ABC):
    def __init__(
        self,
        folder: Path | str,
        *,
        env: Mapping[str, str] | None,
        faults: Iterable[Fault],
        cache: Path | None,
        fake_requests: bool,
        timeout: float,
        gpu: str = "B200",
    ) -> None:
        if gpu not in GPUS:
            raise ValueError(f"gpu is {gpu!r}; choose from {tuple(GPUS)}")
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log_path = self.folder / "engine.log"
        self._timeout = timeout
        overrides = {GPU: gpu, FAKE_REQUESTS: "1" if fake_requests else "", **(env or {})}
        self._environment = self._make_environment(cache, overrides)
        self._faults = FaultFolder(self.folder)
        self.plant(*faults)
        self._process: Process | None = None

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def log(self) -> str:
        """Everything that the engine's processes have printed so far."""
        return self.log_path.read_text(errors="replace")

    @property
    def pid(self) -> int:
        """The id of the first process, which is also that of the process group."""
        if self._process is None:
            raise RigError("the engine is not running; start it in a `with` statement")
        return self._process.pid

    def plant(self, *faults: Fault) -> None:
        """Replaces the current faults, from the next kernel call on, and forgets witnesses."""
        self._faults.plant(faults)
        self._faults.forget_witnesses()

    def witnesses(self) -> list[dict[str, Any]]:
        """What the leaves saved since the last `plant`, oldest first."""
        return self._faults.witnesses()

    def stop(self) -> None:
        """Lets the engine shut down, and then kills whatever is left of its process group."""
        process = self._process
        if process is None:
            return
        try:
            self._ask_to_stop(process)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        finally:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            _await_empty_group(process.pid)

    def _make_environment(self, cache: Path | None, overrides: Mapping[str, str]) -> dict[str, str]:
        return child_environment(self.folder, cache, overrides)

    @abstractmethod
    def _start(self) -> None:
        """Calls `_spawn`, and returns once the engine is ready."""

    @abstractmethod
    def _ask_to_stop(self, process: Process) -> None: ...

    def _spawn(self, command: Sequence[str], pass_fds: Sequence[int] = ()) -> None:
        """Runs `python -m` on a command. The descriptors' numbers end its arguments."""
        with self.log_path.open("wb") as log:
            fork = warm.fork(command, self._environment, [log.fileno(), *pass_fds])
            self._process = fork or subprocess.Popen(
                [sys.executable, "-m", *command, *map(str, pass_fds)],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                start_new_session=True,
            )

    def _has_exited(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def _failure(self, what: str) -> RigError:
        tail = "\n".join(self.log.splitlines()[-_LOG_TAIL_LINES:])
        return RigError(f"{what}\n--- the end of {self.log_path} ---\n{tail}")


def _await_empty_group(group: int) -> None:
    """A kill takes a moment. The wait is bounded, since an orphan may never be reaped."""
    deadline = time.monotonic() + _REAP_SECONDS
    with contextlib.suppress(ProcessLookupError):
        while time.monotonic() < deadline:
            os.killpg(group, 0)
            time.sleep(0.02)
