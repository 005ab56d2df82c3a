"""The memory of captured graphs, which is reused as CUDA's caching allocator reuses it.

A block is free again once the last tensor that owns it is gone, and a later allocation in any
capture may get it. Its memory stays, so a graph that has only its address reads what came later.
"""

import ctypes
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_GRAIN = 512  # bytes, as on CUDA

_blocks: dict[int, Tensor] = {}  # by address
_free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)  # addresses, by stream and size
stream = 0  # a block goes only to later kernels of the one on which it was allocated


def move_in(storage: UntypedStorage) -> UntypedStorage:
    """Gives a block with the same bytes. The result owns it."""
    size = -(-storage.nbytes() // _GRAIN) * _GRAIN
    free = _free[stream, size]
    if not free:
        block = torch.empty(size, dtype=torch.uint8, device="cpu")
        _blocks[block.data_ptr()] = block
        free.append(block.data_ptr())
    address = free.pop()
    ctypes.memmove(address, storage.data_ptr(), storage.nbytes())
    memory = _memory(address, storage.nbytes())
    weakref.finalize(memory, free.append, address).atexit = False
    return _as_storage(memory)


def unowned(tensor: Tensor) -> Tensor:
    """A view that keeps no block from being reused. Any other memory it keeps alive."""
    if tensor.layout != torch.strided or tensor.untyped_storage().data_ptr() not in _blocks:
        return tensor.detach()
    storage = tensor.untyped_storage()
    return view_of(_as_storage(_memory(storage.data_ptr(), storage.nbytes())), tensor)


def view_of(storage: UntypedStorage, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def _as_storage(memory: Any) -> UntypedStorage:
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
