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

from nanprobe.device import kernels, layout, ops
from nanprobe.device.kernels.launcher import Launcher, options_for
from nanprobe.device.link import HostLink
from nanprobe.device.selftest import self_test

TARGETS = {
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Variants:
    """Stands in a launcher's place, and notes the specialisation key of each launch."""

    def __init__(self, launcher: Launcher, target: str) -> None:
        self._target, kernel = TARGETS[target], launcher.kernel
        self._options = options_for(self._target, launcher.registers)
        self._kernel = triton.JITFunction(kernel.fn) if kernels.INTERPRETED else kernel
        self._backend = make_backend(self._target)
        signature, parameters = self._kernel.signature, self._kernel.params
        self._bind = create_function_from_signature(signature, parameters, self._backend)
        self.by_key: dict[str, Any] = {}
        self.grids: list[tuple[int, ...]] = []

    def __call__(self, grid: tuple[int, ...], *arguments: Any) -> None:
        options = self._options
        constants = options.get("launch_pdl", False), layout.FINGERPRINT
        bound = self._bind(*arguments, *constants, **options)
        self.by_key.setdefault(repr(bound[1:]), (options, *bound))
        self.grids.append(grid)

    def compile(self) -> Iterator[Any]:
        """Needs no GPU, but a process without TRITON_INTERPRET."""
        for bound in self.by_key.values():
            options, *specialisation = self._kernel._pack_args(self._backend, *bound)
            source = ASTSource(self._kernel, *specialisation)
            yield triton.compile(source, target=self._target, options=vars(options))


@contextlib.contextmanager
def watch(target: str) -> Iterator[dict[str, Variants]]:
    """The variants of each kernel that are selected inside the block. None runs."""
    seen = {name: Variants(each, target) for name, each in kernels.LAUNCHERS.items()}
    with mock.patch.object(kernels, "LAUNCHERS", seen):
        yield seen


@contextlib.contextmanager
def shadow(target: str) -> Iterator[dict[str, Variants]]:
    """As `watch`, for the launches that a GPU would get in place of the CPU implementation's."""
    launch = ops._launch

    def both(name: str, *arguments: Any) -> None:
        getattr(kernels, name)(*arguments[:-1])
        launch(name, *arguments)

    with watch(target) as seen, mock.patch.object(ops, "_launch", both):
        yield seen


def warmed(target: str) -> dict[str, set[str]]:
    """The keys that a tracer compiles as it starts."""
    with shadow(target) as seen:
        for holds in (False, True):
            self_test(HostLink(torch.device("cpu")), "torch", holds=holds)
    return {name: set(each.by_key) for name, each in seen.items()}
