"""Runs ordinary Python commands with the rig's stand-ins and planted faults, and no engine."""

import subprocess
from collections.abc import Iterable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from rig.environment import WARM
from rig.faults import Fault
from rig.process import EngineProcess, Process

# FlashInfer's callers zero hundreds of megabytes of scratch, and fresh pages are slow to touch.
_REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


class Offline(EngineProcess):
    """A context manager. vLLM is imported once, and each command gets a fork of that process."""

    def __init__(self, folder: Path | str, *, timeout: float = 300) -> None:
        env = {**_REUSE_MEMORY, WARM: ""}  # only a new process reads the allocator's variables
        super().__init__(
            folder, env=env, faults=(), cache=None, fake_requests=False, timeout=timeout
        )
        self._connection: Connection[Any, Any] | None = None

    def run(
        self, *arguments: object, faults: Iterable[Fault] = (), upstream: bool = False
    ) -> subprocess.CompletedProcess[str]:
        """Takes what `python` would: a script, `-m MODULE` or `-c CODE`, and then its arguments.

        A kernel cannot tell its layer or rank here, so the faults' filters on those do not apply.
        With `upstream`, vLLM cannot be imported, and the kernels' own packages can.
        """
        assert self._connection is not None, "start it in a `with` statement"
        command = [str(each) for each in arguments]
        self.plant(*faults)
        try:
            self._connection.send((command, str(Path.cwd()), upstream))
            if not self._connection.poll(self._timeout):
                self.stop()
                raise self._failure(f"the command did not end in {self._timeout} s")
            status = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._failure("the rig's process died") from None
        stdout, stderr = ((self.folder / name).read_text() for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(command, status, stdout, stderr)

    def _start(self) -> None:
        """Returns at once, so that the imports overlap whatever the caller does next."""
        self._connection, theirs = Pipe()
        with theirs:
            self._spawn(["rig.offline.host"], pass_fds=[theirs.fileno()])

    def _ask_to_stop(self, process: Process) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
