"""Triton's own CUDA driver and C launcher, with the simulator in the GPU's place.

Triton keeps one copy of that launcher, so a process cannot use both the simulator and a GPU.
"""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime import build

from ptxsim.runner import Launch

_Callback = ctypes.CFUNCTYPE(None, *[ctypes.c_uint] * 5, ctypes.POINTER(ctypes.c_void_p))
_MOST_THREADS, _MOST_SHARED_BYTES = 1024, 227 << 10


class Handle:
    """Stands for a loaded kernel, and notes what the launcher passes to the driver."""

    def __init__(self, parameter_bytes: Sequence[int], note: Callable[[Launch], None]) -> None:
        def launch(x: int, y: int, z: int, threads: int, shared_bytes: int, pointers: Any) -> None:
            arguments = [
                int.from_bytes(ctypes.string_at(pointers[index], size), "little")
                for index, size in enumerate(parameter_bytes)
            ]
            note(Launch((x, y, z), threads, shared_bytes, arguments))

        self._callback = _Callback(launch)

    def load(self, kernel: Any) -> None:
        """Makes one of Triton's compiled kernels launch through this handle."""
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        utils = triton.runtime.driver.active.utils
        loaded = (0, address, 0, 0, _MOST_THREADS)
        properties = {"max_shared_mem": _MOST_SHARED_BYTES}
        with (
            _building(),
            mock.patch.object(utils, "load_binary", return_value=loaded),
            mock.patch.object(utils, "get_device_properties", return_value=properties),
        ):
            kernel._init_handles()


def idle_handle() -> int:
    """Stands for a kernel whose launch ends where the driver would begin."""
    return int(ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value or 0)


@contextlib.contextmanager
def active(capability: int) -> Iterator[None]:
    """Only for a launch, since the process's other kernels may be interpreted."""
    drivers = triton.runtime.driver
    before = drivers._active
    drivers.set_active(_driver(capability))
    try:
        yield
    finally:
        drivers.set_active(before)


@functools.cache
def _driver(capability: int) -> Any:
    with _building():
        driver = nvidia.CudaDriver()
    driver.get_current_device = driver.get_current_stream = lambda *_: 0
    driver.get_device_capability = lambda *_: divmod(capability, 10)
    return driver


def _building() -> contextlib.AbstractContextManager[object]:
    """Triton 3.6 builds its C from a string, and 3.8 from a file."""

    def from_file(src_path: str, **options: Any) -> Any:
        return _build(Path(src_path).read_text(), **options)

    return mock.patch.multiple(
        nvidia,
        create=True,
        library_dirs=list,
        compile_module_from_src=_build,
        compile_module_from_file=from_file,
    )


def _build(src: str, name: str, include_dirs: list[str], **_: Any) -> Any:
    # The driver's other functions are never called, and must not keep the module from loading.
    unused = sorted(set(re.findall(r"\bcu[A-Z]\w+(?=\()", src)))
    weak = "".join(f"#pragma weak {each}\n" for each in unused)
    prelude = Path(__file__).with_name("driver.h").read_text()
    return build.compile_module_from_src(prelude + weak + src, name, include_dirs=include_dirs)
