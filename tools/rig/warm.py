"""Forks engines from a parent that has imported vLLM's libraries, which is half of a start.

The parent holds nothing of vLLM, the rig or nanprobe. So an edit to those never makes it stale,
and every variable that they read can differ between its engines.
"""

import contextlib
import fcntl
import hashlib
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from rig.environment import GPU, LIBCUDA, WARM
from rig.gpus import GPUS

_PARENT = Path(__file__).parent / "inside" / "warm_parent.py"
# Python, the loader and the libraries read these only once, so each set has its own parent.
_READ_EARLY = (
    *("PYTHON", "LD_", "LANG", "LC_", "HOME", "PATH", "TMPDIR", "OMP_", "MKL_", "CXX"),
    *("TORCH", "PYTORCH", "TRITON", "CUDA", "HF_", "FLASHINFER"),
)


class Fork:
    """As much of a `Popen` as the rig uses, for a process that is not this one's child."""

    def __init__(self, pid: int) -> None:
        self.pid = pid

    def poll(self) -> int | None:
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return 0
        return None

    def wait(self, timeout: float = math.inf) -> None:
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("the engine", timeout)
            time.sleep(0.02)

    def terminate(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)


def fork(command: Sequence[str], env: Mapping[str, str], descriptors: Sequence[int]) -> Fork | None:
    """Runs `python -m` on a command, or returns None if it has to start the usual way.

    The first descriptor becomes its output. The number of a second one ends its arguments.
    """
    if not env.get(WARM) or "COVERAGE_PROCESS_START" in env:
        return None
    try:
        with _connect(env) as channel, Connection(os.dup(channel.fileno())) as connection:
            socket.send_fds(channel, [b"."], descriptors)
            connection.send((os.getpid(), float(env[WARM]), (command, dict(env), Path.cwd())))
            return Fork(connection.recv())
    except (EOFError, OSError):  # the parent has failed, or has just left
        return None


def _connect(env: Mapping[str, str]) -> socket.socket:
    early = {name: env[name] for name in sorted(env) if name.startswith(_READ_EARLY)}
    early |= {"PYTHONPATH": "", **GPUS[env[GPU]].flashinfer_variables()}
    key = hashlib.sha256(repr((sys.executable, _PARENT.read_text(), early)).encode()).hexdigest()
    folder = Path(env[LIBCUDA]).parent / "parents" / key[:12]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, channel = os.open(folder, os.O_RDONLY), socket.socket(socket.AF_UNIX)
    address = f"/proc/self/fd/{descriptor}/socket"  # the real path may be too long for a socket
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if channel.connect_ex(address):
            _start_parent(folder, address, early, env[LIBCUDA])
            channel.connect_ex(address)
        return channel
    finally:
        os.close(descriptor)


def _start_parent(folder: Path, address: str, env: Mapping[str, str], libcuda: str) -> None:
    Path(address).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, (folder / "log").open("wb") as log:
        listener.bind(address)
        listener.listen()
        subprocess.run(
            [sys.executable, "-P", _PARENT, str(listener.fileno()), libcuda],
            env=env,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            check=False,
        )
