"""A stand-in for CUDA graphs: record the kernels once, then replay them on the same memory.

As on a GPU, Python that ran during capture does not run on replay, scalars are frozen, and memory
that is freed during a capture is used again.
Unlike on a GPU, the kernels also execute while they are recorded. This module needs no vLLM.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from rig import graph_pool

T = TypeVar("T")

# An operator from one of these is a single kernel. Any other is Python that launches kernels.
_KERNEL_NAMESPACES = {"aten", "prims", "inductor", "mkl", "mkldnn", "nanprobe"}
_HOST_CODE = {"nanprobe::watch"}  # which is no kernel, whatever its namespace
_HOST_SYNCS = {
    f"aten::{name}"
    for name in ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal")
}
_ALLOCATIONS = ("aten::empty", "aten::new_empty")
_CPU = torch._C.DispatchKey.CPU

counts: Counter[str] = Counter()
captured: list["Graph"] = []


@dataclass(frozen=True)
class _Entry:
    name: str
    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Graph:
    """Takes the place of `torch.cuda.CUDAGraph`."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._entries: list[_Entry] = []

    @property
    def names(self) -> list[str]:
        """The recorded kernels in order, such as "aten::mm", "triton::scan" or "leaf::decode"."""
        return [entry.name for entry in self._entries]

    def move_last(self, first: int, to: int) -> int:
        """Moves the entries from `first` on to an earlier place, and counts them."""
        moved = self._entries[first:]
        self._entries[to:] = moved + self._entries[to:first]
        return len(moved)

    def capture_begin(self, *_: Any, **__: Any) -> None:
        if is_capturing():
            raise RuntimeError("this thread is already capturing a graph")
        _thread.graph = self
        _thread.recorder.__enter__()

    def capture_end(self) -> None:
        if _thread.graph is not self:
            raise RuntimeError("this thread is not capturing this graph")
        _thread.recorder.__exit__(None, None, None)
        _thread.graph = None
        counts["captures"] += 1
        captured.append(self)

    def replay(self) -> None:
        counts["replays"] += 1
        with torch.inference_mode():
            for entry in self._entries:
                fresh = entry.kernel(*entry.args, **entry.kwargs)
                for old, new in zip(_tensors(entry.result), _tensors(fresh), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def reset(self) -> None:
        self._entries.clear()


@contextlib.contextmanager
def capture(cuda_graph: Graph, pool: Any = None, *_: Any, **__: Any) -> Iterator[None]:
    """Takes the place of `torch.cuda.graph`."""
    cuda_graph.capture_begin(*(() if pool is None else (pool,)), capture_error_mode="global")
    try:
        yield
    finally:
        cuda_graph.capture_end()


def capturing() -> Graph | None:
    return _thread.graph


def is_capturing() -> bool:
    return _thread.graph is not None


def launch(name: str, kernel: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `kernel`. Under capture the call becomes one entry, whatever it does inside."""
    graph = _thread.graph
    if graph is None or _thread.inside_kernel:
        return kernel(*args, **kwargs)
    _thread.inside_kernel = True
    try:
        with _disable_current_modes():
            result = kernel(*args, **kwargs)
            if not _only_makes_views(kernel, args, result):
                result = _pooled(result, (args, kwargs))
                # A graph holds addresses, so it must not follow a tensor that is later
                # reshaped in place or pointed at other memory, nor keep one alive.
                frozen = tree_map_only(torch.Tensor, graph_pool.unowned, (args, kwargs, result))
                graph._entries.append(_Entry(name, kernel, *frozen))
    finally:
        _thread.inside_kernel = False
    return result


def as_kernel(name: str, kernel: Callable[..., T]) -> Callable[..., T]:
    """Wraps a function that the dispatcher does not see, so that graphs record it."""

    @functools.wraps(kernel)
    def recorded(*args: Any, **kwargs: Any) -> T:
        return launch(name, kernel, *args, **kwargs)

    return recorded


def as_host_code(function: Callable[..., T]) -> Callable[..., T]:
    """Hides from graphs a function whose tensors would be on the host beside a real GPU."""

    @functools.wraps(function)
    def unrecorded(*args: Any, **kwargs: Any) -> T:
        with _disable_current_modes():
            return function(*args, **kwargs)

    return unrecorded


def replacements() -> dict[str, Any]:
    """The attributes of `torch.cuda` that the stand-in takes over."""
    return {"CUDAGraph": Graph, "graph": capture, "is_current_stream_capturing": is_capturing}


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func._schema.name
        is_foreign = func.namespace not in _KERNEL_NAMESPACES
        if (is_foreign and func.has_kernel_for_dispatch_key(_CPU)) or name in _HOST_CODE:
            with self:
                return func.redispatch(torch._C.DispatchKeySet(_CPU), *args, **kwargs)
        if name in _HOST_SYNCS:
            raise RuntimeError(f"{name} waits for the device, which a graph capture forbids")
        if name.startswith(_ALLOCATIONS):
            return _pooled(func(*args, **kwargs), (args, kwargs))
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        return launch(name, func, *args, **kwargs)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.graph: Graph | None = None
        self.inside_kernel = False
        # One recorder serves all graphs, because a breakable capture ends one graph and begins
        # the next from inside an operator, and so out of step with the stack of modes.
        self.recorder: Any = _Recorder()  # type: ignore[no-untyped-call]


_thread = _ThreadState()


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _pooled(result: T, arguments: Any) -> T:
    """Moves the memory that a call has allocated for its result into the graphs' pool."""
    given = {tensor.untyped_storage().data_ptr() for tensor in _tensors(arguments)}
    moved: dict[int, torch.UntypedStorage] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) in given or not storage.nbytes():
            return tensor
        if address not in moved:
            moved[address] = graph_pool.move_in(storage)
        return graph_pool.view_of(moved[address], tensor)

    pooled: T = tree_map_only(torch.Tensor, move, result)
    return pooled if moved else result


def _only_makes_views(kernel: Any, args: tuple[Any, ...], result: Any) -> bool:
    if not isinstance(kernel, torch._ops.OpOverload) or kernel._schema.is_mutable:
        return False
    inputs = {tensor.untyped_storage().data_ptr() for tensor in _tensors(args)}
    outputs = {tensor.untyped_storage().data_ptr() for tensor in _tensors(result)}
    return bool(outputs) and outputs <= inputs
