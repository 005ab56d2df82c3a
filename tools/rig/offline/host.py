"""The child process of an `Offline`: installs the stand-ins, and forks for each command."""

import contextlib
import gc
import multiprocessing
import os
import runpy
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from rig import environment
from rig.faults import Fault, FaultFolder
from rig.inside import interpreter
from rig.inside.cpu_platform import DEVICE_MEMORY
from rig.leaves.injection import Injector, Step
from rig.offline import kernels

# With no scheduler to ask, every row is live, and every sequence is long enough.
_STEP = Step(served=True, real_tokens=sys.maxsize, longest_sequence=sys.maxsize)


class _Anywhere(FaultFolder):
    def plan(self) -> tuple[str, list[Fault]]:
        name, faults = super().plan()
        anywhere = {"layer": None, "rank": None, "dp_rank": None, "draft": None}
        return name, [replace(fault, **anywhere) for fault in faults]  # type: ignore[arg-type]


def main(connection: "Connection[Any, Any]") -> None:
    folder = Path(os.environ[environment.FOLDER])
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    interpreter.install()
    binder = kernels.install(Injector(_Anywhere(folder), 0, 0, lambda: _STEP))
    _pass_for_a_gpu()
    gc.freeze()
    with contextlib.suppress(EOFError):
        while True:
            arguments = (*connection.recv(), folder)
            child = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
            child.start()
            child.join()
            connection.send(child.exitcode)
    del binder  # its operators had their kernels until here


def _pass_for_a_gpu() -> None:
    accelerator: Any = torch.accelerator
    device: Any = torch.cpu
    accelerator.current_accelerator = lambda check_available=False: torch.device("cpu")
    accelerator.current_device_index = lambda: "cpu"
    device.mem_get_info = lambda: (DEVICE_MEMORY, DEVICE_MEMORY)
    device.empty_cache = lambda: None


def _run(command: list[str], directory: str, folder: Path) -> None:
    os.chdir(directory)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with (folder / name).open("w") as file:
            os.dup2(file.fileno(), descriptor)
    if command[0] == "-c":
        sys.argv = ["-c", *command[2:]]
        exec(command[1], {"__name__": "__main__"})
    elif command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
