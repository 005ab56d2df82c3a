"""Launches a kernel that has one variant, without asking Triton each time which one it is."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from nanprobe.device import layout


class Launcher:
    """The kernel's first parameter is a tensor, and its last are `overlaps` and `fingerprint`."""

    def __init__(self, kernel: Any, registers: int = 96) -> None:
        """Cap the kernel's `registers`, so that only its cold path spills.

        Left alone, ptxas gives that path over 200, and an SM holds two programs. At 96 it holds
        five, and at 64 eight.
        """
        self.kernel, self.registers = kernel, registers
        self._direct: dict[int, Callable[..., None]] = {}  # by device

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        index = arguments[0].get_device()
        launch: Callable[..., None] = self._direct.get(index) or self._through_jit
        if index >= 0 and index != torch.cuda.current_device():  # where Triton would launch
            with torch.cuda.device(index):
                launch(grid, *arguments)
        else:
            launch(grid, *arguments)

    def _through_jit(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        if not isinstance(self.kernel, triton.JITFunction):  # it is interpreted
            self.kernel[grid](*arguments, False, layout.FINGERPRINT)
            return
        driver = triton.runtime.driver.active
        options = options_for(driver.get_current_target(), self.registers)
        constants = options.get("launch_pdl", False), layout.FINGERPRINT
        compiled = self.kernel[grid](*arguments, *constants, **options)
        run, stream_of, index = compiled.run, driver.get_current_stream, arguments[0].get_device()
        # As Triton's own launch has them, but with no hooks for its profiler.
        handles = compiled.function, compiled.packed_metadata, None, None, None

        def launch(grid: tuple[int, int, int], *arguments: Any) -> None:
            run(*grid, stream_of(index), *handles, *arguments, *constants)

        self._direct[index] = launch


def options_for(target: Any, registers: int) -> dict[str, Any]:
    """Give Triton's options for a GPU. Its AMD backend has neither of these."""
    if target.backend != "cuda":
        return {}
    return {"maxnreg": registers, "launch_pdl": target.arch >= 90}
