"""The parent that `rig.warm` forks engines from. It runs as a script, and never imports the rig."""

import contextlib
import ctypes
import gc
import importlib
import os
import runpy
import signal
import socket
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

_LIBRARIES = (
    "torch._inductor.compile_fx",
    "transformers.models.auto.image_processing_auto",
    "transformers.modeling_utils",
    "flashinfer",
    "cutlass",
    "xgrammar",
    "compressed_tensors",
    "openai.types.chat",
    "openai.types.responses",
    "aiohttp",
    "fastapi",
)
_PATIENCE = 10  # seconds, for a launcher that has connected to say what it wants

Job = tuple[list[str], dict[str, str], Path]  # a command, its variables and its folder


def _warm_up(libcuda: str) -> None:
    # As vLLM sets it. Otherwise torch takes every fork for one that must not fork again.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    ctypes.CDLL(libcuda)
    for name in _LIBRARIES:
        importlib.import_module(name)
    # Inductor would start several Pythons in each engine, to try the CPU's instruction sets.
    importlib.import_module("torch._inductor.cpu_vec_isa").valid_vec_isa_list()
    gc.freeze()


def _serve(listener: socket.socket) -> tuple[Job, list[int]]:
    """Returns only in a fork. The parent leaves once its launchers have, and their wait is over."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that an engine's id goes when it ends
    listener.settimeout(1)
    launchers: dict[int, float] = {}
    deadline = time.monotonic() + _PATIENCE
    while launchers or time.monotonic() < deadline:
        with contextlib.suppress(TimeoutError, EOFError, ConnectionError):
            channel = listener.accept()[0]
            with channel, Connection(os.dup(channel.fileno())) as connection:
                descriptors = socket.recv_fds(channel, 1, 2)[1]
                launcher, launchers[launcher], job = connection.recv()
                if not os.fork():
                    os.setsid()
                    with contextlib.suppress(ConnectionError):
                        connection.send(os.getpid())
                        return job, descriptors
                    os._exit(1)
                for each in descriptors:
                    os.close(each)
        for launcher in [each for each in launchers if not Path(f"/proc/{each}").exists()]:
            deadline = max(deadline, time.monotonic() + launchers.pop(launcher))
    os._exit(0)


def _run(job: Job, descriptors: list[int]) -> None:
    (module, *arguments), env, folder = job
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    log, *others = descriptors
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.chdir(folder)
    os.environ.update(env)
    sys.path[:0] = [str(folder), *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv[1:] = [*arguments, *map(str, others)]
    importlib.invalidate_caches()
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    if os.fork():  # the launcher waits for this process, and not for the imports
        os._exit(0)
    with socket.socket(fileno=int(sys.argv[1])) as _listener:
        _warm_up(sys.argv[2])
        _order = _serve(_listener)
    _run(*_order)
