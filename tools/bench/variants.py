"""Asks Triton's own binder which variant of a kernel each launch selects, and compiles those."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from nanprobe.device import cpu, kernels
from nanprobe.device.link import HostLink
from nanprobe.device.selftest import self_test

TARGETS = {
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Variants:
    """Stands in a kernel's place, and notes the specialisation key of each launch."""

    def __init__(self, kernel: Any, target: str) -> None:
        self._target = TARGETS[target]
        self._kernel = triton.JITFunction(kernel.fn) if kernels.INTERPRETED else kernel
        self._backend = make_backend(self._target)
        signature, parameters = self._kernel.signature, self._kernel.params
        self._bind = create_function_from_signature(signature, parameters, self._backend)
        self.by_key: dict[str, Any] = {}
        self.grids: list[tuple[int, ...]] = []

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        def launch(*arguments: Any, **options: Any) -> None:
            given = options if self._target.backend == "cuda" else {}
            bound = self._bind(*arguments, **given)
            self.by_key.setdefault(repr(bound[1:]), (given, *bound))
            self.grids.append(grid)

        return launch

    def compile(self) -> Iterator[Any]:
        """Needs no GPU, but a process without TRITON_INTERPRET."""
        for bound in self.by_key.values():
            options, *specialisation = self._kernel._pack_args(self._backend, *bound)
            source = ASTSource(self._kernel, *specialisation)
            yield triton.compile(source, target=self._target, options=vars(options))


@contextlib.contextmanager
def watch(target: str) -> Iterator[tuple[Variants, Variants]]:
    """The variants of `begin` and of `probe` that are selected inside the block. None runs."""
    begin = Variants(vars(kernels)["begin_kernel"], target)
    probe = Variants(vars(kernels)["probe_kernel"], target)
    with mock.patch.multiple(kernels, begin_kernel=begin, probe_kernel=probe):
        yield begin, probe


@contextlib.contextmanager
def shadow(target: str) -> Iterator[tuple[Variants, Variants]]:
    """As `watch`, for the launches that a GPU would get in place of the CPU implementation's."""

    def both(name: str) -> Any:
        real = getattr(cpu, name)
        return lambda *arguments: (getattr(kernels, name)(*arguments), real(*arguments))

    with watch(target) as seen, mock.patch.multiple(cpu, begin=both("begin"), probe=both("probe")):
        yield seen


def warmed(target: str) -> list[set[str]]:
    """The keys that a tracer compiles as it starts."""
    with shadow(target) as seen:
        self_test(HostLink(torch.device("cpu")), "torch")
    return [set(each.by_key) for each in seen]
