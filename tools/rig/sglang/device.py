"""Makes SGLang, and nothing else in its process, see a GPU. Tensors for it are made on the CPU."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo  # it takes stock of torch.cuda when imported, so that must come first
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from rig import graphs
from rig.sglang import streams
from rig.sglang.patches import nothing, on_import, replace

CPU = torch.device("cpu")
# An RTX PRO 6000, for which SGLang chooses FlashInfer.
_GPU = SimpleNamespace(
    name="rig",
    uuid="rig",
    major=12,
    minor=0,
    total_memory=96 << 30,
    L2_cache_size=128 << 20,
    multi_processor_count=8,
    is_integrated=False,
    gcnArchName="",
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=1536,
    regs_per_multiprocessor=1 << 16,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=99 << 10,
    shared_memory_per_multiprocessor=100 << 10,
)
_ANSWERS = {
    "get_device_capability": (_GPU.major, _GPU.minor),
    "get_device_properties": _GPU,
    "get_device_name": _GPU.name,
    "mem_get_info": (_GPU.total_memory, _GPU.total_memory),
    "cudart": SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0),
    "memory_stats": {},
    "memory_snapshot": [],
    **dict.fromkeys(("current_device", "current_blas_handle"), 0),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated"), 0),
    **dict.fromkeys(("memory_reserved", "max_memory_reserved"), 0),
    **dict.fromkeys(("init", "set_device", "synchronize", "empty_cache", "ipc_collect")),
    "reset_peak_memory_stats": None,
}
_COLLECTIVES = (
    *("all_reduce", "all_to_all_single", "all_gather_single", "reduce_scatter_single"),
    *("all_gather_into_tensor", "reduce_scatter_tensor"),
)
_RUNNER = "sglang.srt.model_executor"


class OnCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, options = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("cuda", "pin_memory"):
            return args[0]
        # Coming back to the host copies, or the next step would overwrite this one's results.
        targets = [each for each in (*args[1:2], options.get("device")) if isinstance(each, str)]
        if name == "cpu" or (name == "to" and "cpu" in targets):
            args = args[0].clone(), *args[1:]
        elif name == "to" and args[1:] and _means_gpu(args[1]):
            args = args[0], CPU, *args[2:]
        if _means_gpu(options.get("device")):
            options["device"] = CPU
        if options.get("pin_memory"):
            options["pin_memory"] = False
        return func(*args, **options)


def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """For code that runs inside an operator or a graph's replay, where the mode is off."""

    @functools.wraps(function)
    def inside(*args: Any, **kwargs: Any) -> Any:
        with OnCpu():
            return function(*args, **kwargs)

    return inside


def install() -> None:
    _answer_for_cuda()
    set_default = DeviceContext.__init__
    DeviceContext.__init__ = lambda self, to: set_default(self, CPU if _means_gpu(to) else to)
    contextlib.ExitStack().enter_context(OnCpu())  # for good
    torch.Tensor.record_stream = nothing
    _run_operators_on_cpu()
    _communicate_by_gloo()
    replace(f"{_RUNNER}.runner_backend.full_cuda_graph_backend", _upload_cuda_graph=nothing)
    replace(
        f"{_RUNNER}.runner_backend_utils.breakable_cuda_graph.breakable_cuda_graph",
        _is_stream_capturing=lambda _: graphs.is_capturing(),
    )
    replace("sglang.srt.utils.common", get_nvgpu_memory_capacity=lambda: _GPU.total_memory >> 20)
    on_import("triton.runtime.interpreter")(_record_triton)


def _means_gpu(device: object) -> bool:
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return is_named or type(device) is int


def _answer_for_cuda() -> None:
    def for_sglang(answer: int) -> Callable[[], int]:
        """torch, Triton, Transformers and FlashInfer must go on seeing no GPU."""
        return lambda: sys._getframe(1).f_globals["__name__"].startswith("sglang") and answer

    pools = zip(itertools.repeat(0), itertools.count(1))
    shared = streams.replacements() | graphs.replacements()
    own = {
        **{name: lambda *_, found=value, **__: found for name, value in _ANSWERS.items()},
        "is_available": for_sglang(True),
        "device_count": for_sglang(8),
        "device": type("device", (contextlib.nullcontext,), {}),
        "graph_pool_handle": lambda: next(pools),
    }
    vars(torch.cuda).update(own | shared)
    vars(torch.cpu).update(shared)  # which is where a tensor's device leads


def _run_operators_on_cpu() -> None:
    """SGLang's own operators are Python functions, registered for CUDA tensors only."""
    register: Any = torch.library.Library.impl

    def also_here(library: Any, name: Any, function: Any, key: str = "", **options: Any) -> None:
        if (library.ns, key) == ("sglang", "CUDA"):
            function, key = on_cpu(function), "CPU"
        register(library, name, function, key, **options)

    torch.library.Library.impl = also_here


def _communicate_by_gloo() -> None:
    distributed: Any = torch.distributed
    for name in (each for each in _COLLECTIVES if hasattr(distributed, each)):
        collective = graphs.as_kernel(f"collective::{name}", getattr(distributed, name))
        setattr(distributed, name, collective)
    new_group = distributed.new_group
    distributed.new_group = lambda ranks=None, **_: new_group(ranks, backend="gloo")

    @on_import("sglang.srt.distributed.parallel_state")
    def _(module: Any) -> None:
        module._group_coordinator_device = lambda _: CPU
        build = module.GroupCoordinator.__init__

        def without_nccl(group: Any, **given: Any) -> None:
            build(group, **given | {"use_pynccl": False})
            group.device = CPU

        module.GroupCoordinator.__init__ = without_nccl


def _record_triton(module: Any) -> None:
    import triton.language.extra.cuda as extra

    from rig.inside import interpreter

    interpreter.install()
    extra.gdc_wait = extra.gdc_launch_dependents = nothing
    interpret = module.GridExecutor.__call__

    def without_the_mode(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return interpret(executor, *args, **kwargs)

    def recorded(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = f"triton::{executor.fn.__name__}"
        return graphs.launch(name, without_the_mode, executor, *args, **kwargs)

    module.GridExecutor.__call__ = recorded
