"""A Triton kernel that is launched as usual, and runs on the simulator."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import triton

from ptxsim import driver, runner
from ptxsim.assembler import Code, assemble
from ptxsim.compiler import compile_kernel
from ptxsim.runner import Launch, Region

_log = logging.getLogger("ptxsim")


class Simulated:
    """Takes CPU tensors. A launch may write its tensor arguments, and read `readable` as well."""

    def __init__(self, kernel: Any, capability: int = 90) -> None:
        self.readable: Sequence[torch.Tensor] = ()
        self.launches = 0
        self.instructions = 0  # of the latest launch's busiest warp
        self._capability = capability
        self.function = triton.JITFunction(kernel.fn, **getattr(kernel, "kwargs", {}))
        self._handles: list[driver.Handle] = []
        self._queued: list[tuple[Code, Launch]] = []
        with driver.active(capability):
            self.function.device_caches[0]  # creates the binder, and with it `compile`
        self.function.compile = self._compile

    @property
    def variants(self) -> int:
        return len(self._handles)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        with self.running(arguments):
            self.function[grid](*arguments, **options)

    @contextlib.contextmanager
    def running(self, arguments: Iterable[Any]) -> Iterator[None]:
        """Runs whatever launch of `function` the block makes with these arguments."""
        with driver.active(self._capability):
            yield
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        regions = [*_regions(tensors, True), *_regions(self.readable, False)]
        # Not in the launcher's callback, which could raise nothing.
        while self._queued:
            self.launches += 1
            self.instructions = runner.run(*self._queued.pop(), regions, seed=self.launches)

    def _compile(self, source: Any, target: Any, options: dict[str, Any]) -> Any:
        kernel = compile_kernel(source, target, options)
        code = assemble(kernel.asm["ptx"])
        sizes = list(code.parameters.values())
        handle = driver.Handle(sizes, lambda launch: self._queued.append((code, launch)))
        handle.load(kernel)
        self._handles.append(handle)
        _log.info("ptxsim: running %s as compiled for sm_%d", kernel.name, self._capability)
        return kernel


def _regions(tensors: Iterable[torch.Tensor], is_writable: bool) -> list[Region]:
    """From each one's first element to its last, with the gaps."""
    regions = []
    for tensor in tensors:
        if tensor.numel() and tensor.device.type == "cpu":
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            last = sum((size - 1) * stride for size, stride in steps)
            start = tensor.data_ptr()
            regions.append(Region(start, start + (last + 1) * tensor.itemsize, is_writable))
    return regions
