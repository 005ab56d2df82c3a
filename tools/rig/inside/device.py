"""Makes the CPU pass for a CUDA device: streams, events, graphs and the kernels they record."""

import contextlib
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from vllm.platforms import current_platform

from rig import graph_pool, graphs
from rig.inside.cpu_platform import DEVICE_MEMORY
from rig.inside.older import streams as older_streams

_COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast")
_libraries: list[torch.library.Library] = []


def install_streams() -> None:
    """Must precede the import of vLLM's GPU worker, whose modules copy some of these names."""
    # vLLM's CPU backend has placeholders for streams, events and pinned memory.
    if find_spec("vllm.v1.worker.cpu"):
        placeholders: Any = import_module("vllm.v1.worker.cpu.shm")
        placeholders._EventPlaceholder.query = lambda self: True
        # On CUDA, vLLM knows the current stream only through its own wrapper of this function.
        streams = placeholders.torch_utils
        streams.prev_set_stream = placeholders.noop
        torch.cuda.set_stream = streams._patched_set_stream
    if find_spec("vllm.v1.worker.gpu_model_runner"):
        older_streams.install()
    accelerator: Any = torch.accelerator
    accelerator.get_memory_info = lambda *_: (DEVICE_MEMORY, DEVICE_MEMORY)
    # vLLM passes this as a `device=`, where an integer would mean a GPU.
    accelerator.current_device_index = lambda: "cpu"


def install_graphs() -> None:
    for name, replacement in graphs.replacements().items():
        setattr(torch.cuda, name, replacement)
    _record_triton_launches()
    _record_inductor_kernels()
    # The collective operators only start the work. These wrappers also wait for it.
    for name in _COLLECTIVES:
        collective = getattr(torch.distributed, name)
        setattr(torch.distributed, name, graphs.as_kernel(f"collective::{name}", collective))

    # The real one insists on a CUDA communicator, and otherwise only switches streams.
    coordinator = import_module("vllm.distributed.parallel_state").GroupCoordinator
    coordinator.graph_capture = lambda self, context=None: contextlib.nullcontext(context)
    # A group names a CUDA device for itself, and puts what it receives there.
    coordinator.device = property(lambda self: torch.device("cpu"), lambda self, device: None)

    # Under capture this checks the replicas' token counts, which live on the host.
    metadata = import_module("vllm.forward_context").DPMetadata
    metadata.make = staticmethod(graphs.as_host_code(metadata.make))

    current_platform.import_kernels()
    library = torch.library.Library("_C", "IMPL")
    library.impl("weak_ref_tensor", _weak_reference, "CPU")
    _libraries.append(library)


def _weak_reference(tensor: torch.Tensor) -> torch.Tensor:
    """As on CUDA, its storage is only what the view spans. It keeps no graph's memory alive."""
    start, steps = int(tensor.storage_offset()), zip(tensor.shape, tensor.stride(), strict=True)
    stop = start + 1 + sum((size - 1) * stride for size, stride in steps)
    storage = graph_pool.unowned(tensor).untyped_storage()
    spanned = storage[start * tensor.itemsize : stop * tensor.itemsize]
    return tensor.new_empty(0).set_(spanned, 0, tensor.shape, tensor.stride())


def _record_triton_launches() -> None:
    executor = import_module("triton.runtime.interpreter").GridExecutor
    interpret = executor.__call__

    def recorded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return graphs.launch(f"triton::{self.fn.__name__}", interpret, self, *args, **kwargs)

    executor.__call__ = recorded


def _record_inductor_kernels() -> None:
    """Generated code calls its C++ kernels directly, where no dispatch mode sees them."""
    cache = import_module("torch._inductor.codecache").CppPythonBindingsCodeCache
    load = cache.load_pybinding_async.__func__

    def load_recorded(cls: type, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        wait_for_kernel = load(cls, *args, **kwargs)
        return lambda: graphs.as_kernel("inductor::kernel", wait_for_kernel())

    cache.load_pybinding_async = classmethod(load_recorded)

    # It allocates there too, and under capture the memory must come from the graphs' pool.
    guards: Any = torch._C._dynamo.guards
    allocate = guards._empty_strided_cpu

    def allocate_recorded(size: Any, stride: Any, dtype: torch.dtype) -> Any:
        if graphs.is_capturing():
            return torch.empty_strided(size, stride, dtype=dtype, device="cpu")
        return allocate(size, stride, dtype)

    guards._empty_strided_cpu = allocate_recorded
