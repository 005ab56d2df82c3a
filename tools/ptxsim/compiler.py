"""Compiles kernels in a second process.

Triton chooses between its compiler and its interpreter at import, for its own library of device
functions too. So a process that interprets some kernels, as the rig does, can compile none.
"""

import atexit
import functools
import os
import pickle
import pkgutil
import subprocess
import sys
import traceback
from typing import Any

import triton
from triton.compiler import ASTSource, CompiledKernel

from ptxsim.errors import SimulatorError


class _Kernel(CompiledKernel):  # type: ignore[misc]
    def __del__(self) -> None:
        """Triton would ask the CUDA driver to unload it."""


def compile_kernel(source: Any, target: Any, options: dict[str, Any]) -> Any:
    """As `triton.compile`. The kernel must be one that its module's importer can name."""
    function = source.fn.fn
    name = f"{function.__module__}:{function.__qualname__}"
    child = _child()
    request = name, (source.signature, source.constants, source.attrs), target, options
    pickle.dump(request, child.stdin)
    child.stdin.flush()
    answer = pickle.load(child.stdout)
    if isinstance(answer, str):
        raise SimulatorError(f"{name} does not compile:\n{answer}")
    return _Kernel(source, *answer)


@functools.cache
def _child() -> Any:
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"import {__name__} as compiler; compiler.serve()"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
    atexit.register(child.communicate)  # last registered, first run
    atexit.register(child.kill)
    return child


def serve() -> None:
    """Answers with the files in Triton's cache, or with a traceback, until the parent is gone."""
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what the compiler prints is no answer
    with open(0, "rb") as requests:
        while requests.peek():
            name, specialisation, target, options = pickle.load(requests)
            try:
                source = ASTSource(pkgutil.resolve_name(name), *specialisation)
                kernel = triton.compile(source, target=target, options=options)
                pickle.dump((kernel.metadata_group, kernel.hash), answers)
            except Exception:
                pickle.dump(traceback.format_exc(), answers)
