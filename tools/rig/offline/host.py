"""The child process of an `Offline`: installs the stand-ins, and forks for each command."""

import contextlib
import gc
import multiprocessing
import os
import runpy
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from rig import environment
from rig.inside import interpreter
from rig.offline import anywhere, kernels, upstream


def main(connection: "Connection[Any, Any]") -> None:
    folder = Path(os.environ[environment.FOLDER])
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    interpreter.install()
    binder = kernels.install(anywhere.injector(folder))
    anywhere.pass_for_a_gpu()
    gc.freeze()
    with contextlib.suppress(EOFError):
        while True:
            arguments = (*connection.recv(), folder)
            child = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
            child.start()
            child.join()
            connection.send(child.exitcode)
    del binder  # its operators had their kernels until here


def _run(command: list[str], directory: str, is_upstream: bool, folder: Path) -> None:
    os.chdir(directory)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with (folder / name).open("w") as file:
            os.dup2(file.fileno(), descriptor)
    if is_upstream:
        upstream.replace_vllm()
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
