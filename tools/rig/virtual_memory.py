"""A stand-in for the CUDA driver's memory mapping, over `mmap`. This module needs no vLLM.

Touching an address that is reserved but not mapped kills the process, as it kills a CUDA context.
"""

import ctypes
import itertools
import mmap
import os

from torch import Tensor

_PROT_NONE = 0
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MAP_FAILED = ctypes.c_void_p(-1).value
_GRANULE = 2 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

# The size of each range of addresses, by its start.
_reserved: dict[int, int] = {}
_mapped: dict[int, int] = {}


class VirtualMemory:
    """Has the methods of vLLM's `VmmDriver`, for a device with `capacity` bytes."""

    dlpack_device_type = 1  # the CPU

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._sizes: dict[int, int] = {}
        self._handles = itertools.count(1)

    @property
    def free_bytes(self) -> int:
        return self.capacity - sum(self._sizes.values())

    def ensure_context(self, device_index: int) -> None:
        """The CPU has no contexts."""

    def unusable_runtime_reason(self, device_index: int) -> None:
        return None

    def granularity(self, device_index: int, export_handle_types: int = 0) -> int:
        return _GRANULE

    def reserve(self, size: int) -> int:
        start = _map_unreadable(None, size)
        _reserved[start] = size
        return start

    def free_reserved(self, ptr: int, size: int) -> None:
        _check(_libc.munmap(ptr, size) == 0)
        del _reserved[ptr]

    def create(self, size: int, device_index: int, export_handle_types: int = 0) -> int:
        if size > self.free_bytes:
            raise RuntimeError(f"out of memory: {size} bytes wanted, and {self.free_bytes} free")
        handle = next(self._handles)
        self._sizes[handle] = size
        return handle

    def release(self, handle: int) -> None:
        del self._sizes[handle]

    def map(self, ptr: int, size: int, handle: int) -> None:
        """As with the driver, the pages cannot be read until `set_access`."""
        if size != self._sizes[handle]:
            raise RuntimeError("a mapping must cover its whole allocation")
        _map_unreadable(ptr, size)
        _mapped[ptr] = size

    def set_access(self, ptr: int, size: int, device_index: int) -> None:
        _check(_libc.mprotect(ptr, size, mmap.PROT_READ | mmap.PROT_WRITE) == 0)

    def unmap(self, ptr: int, size: int) -> None:
        """Drops the contents, and keeps the addresses reserved."""
        _map_unreadable(ptr, size)
        del _mapped[ptr]


def mapped_rows(tensor: Tensor) -> Tensor:
    """The leading rows that can be read. A graph holds a view of all of a cache's addresses."""
    first = end = tensor.data_ptr()
    if not any(start <= first < start + size for start, size in _reserved.items()):
        return tensor
    for start, size in sorted(_mapped.items()):
        if start <= end < start + size:
            end = start + size
    row = 1 + sum(
        (n - 1) * step for n, step in zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
    )
    return tensor[: max(0, ((end - first) // tensor.itemsize - row) // tensor.stride(0) + 1)]


def _map_unreadable(address: int | None, size: int) -> int:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | (_MAP_FIXED if address else 0)
    mapped: int = _libc.mmap(address, size, _PROT_NONE, flags, -1, 0)
    _check(mapped != _MAP_FAILED)
    return mapped


def _check(succeeded: bool) -> None:
    if not succeeded:
        raise RuntimeError(os.strerror(ctypes.get_errno()))
