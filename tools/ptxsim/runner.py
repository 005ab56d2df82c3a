"""Builds the machine in `machine/`, and runs one launch on it."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from triton.runtime.cache import get_cache_manager

from ptxsim.assembler import Code
from ptxsim.errors import KernelFaultError

_LANES = 32
_SOURCES = Path(__file__).parent / "machine"
_COMMAND = ("c++", "-std=c++17", "-O2", "-ftree-vectorize", "-shared", "-fPIC")
# Of one warp. Copying a full arena of 256 MiB takes about two million.
MOST_STEPS = 20_000_000


@dataclass(frozen=True)
class Region:
    """Memory that a launch may touch. Races are looked for where it may write."""

    start: int
    stop: int
    is_writable: bool


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: Sequence[int]


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("code", "constants", "regions")),
        *((name, c_uint64) for name in ("region_count", "registers")),
        ("grid", c_uint64 * 3),
        *((name, c_uint64) for name in ("warps", "shared_bytes", "seed", "most_steps")),
    )


class _Fault(ctypes.Structure):
    _fields_ = (
        ("what", c_char_p),
        ("address", c_uint64),
        *((name, c_int64) for name in ("other", "at", "program")),
    )


def run(code: Code, launch: Launch, regions: Sequence[Region], seed: int) -> int:
    """Returns the busiest warp's instructions, or raises at the first fault.

    The seed decides the order of programs and of warps.
    """
    arguments = dict(zip(code.parameters, launch.arguments, strict=True))
    values = [arguments[each] if isinstance(each, str) else each for each in code.constants]
    constants = np.repeat(np.array(values, np.uint64), _LANES)
    table = np.array([(each.start, each.stop, each.is_writable) for each in regions], np.uint64)
    addresses = (each.ctypes.data for each in (code.instructions, constants, table))
    shape = launch.grid, launch.threads // _LANES, launch.shared_bytes
    described = _Launch(*addresses, len(table), code.registers, *shape, seed, MOST_STEPS)
    fault, steps = _Fault(), c_uint64()
    _machine().simulate(*map(ctypes.byref, (described, fault, steps)))
    if fault.what:
        lines = " and ".join(code.lines[at] for at in (fault.at, fault.other) if at >= 0)
        address = f", address {fault.address:#x}" if fault.address else ""
        raise KernelFaultError(
            f"{code.name}: {fault.what.decode()} at {lines} (program {fault.program}{address})"
        )
    return steps.value


@functools.cache
def _machine() -> ctypes.CDLL:
    """Kept in Triton's cache, beside the kernels."""
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    cache = get_cache_manager(hashlib.sha256(repr(_COMMAND).encode() + sources).hexdigest())
    if not (library := cache.get_file("ptxsim.so")):
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "ptxsim.so")
            subprocess.run([*_COMMAND, _SOURCES / "scheduler.cpp", "-o", built], check=True)
            library = cache.put(built.read_bytes(), built.name)
    return ctypes.CDLL(library)
