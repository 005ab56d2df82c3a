"""Puts nanprobe's own kernels on the simulator."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from nanprobe.device import kernels
from nanprobe.device.arguments import Describer
from nanprobe.device.cpu.table import read_table
from nanprobe.device.kernels.launcher import Launcher
from ptxsim.errors import SimulatorError
from ptxsim.kernel import Simulated

_probe, _scan_held, _LAUNCHERS = kernels.probe, kernels.scan_held, dict(kernels.LAUNCHERS)


class Simulation:
    """A kernel may read its operands, and write only the ledger, the arena and the table."""

    def __init__(self, capability: int) -> None:
        self.kernels = {
            name: Simulated(each.kernel, capability) for name, each in _LAUNCHERS.items()
        }
        # nanprobe's own, so that all launches but the first go round Triton's JIT, as on a GPU.
        self.launchers = {
            name: Launcher(self.kernels[name].function, each.registers)
            for name, each in _LAUNCHERS.items()
        }
        # A site keeps every exception from its caller, so a test must look here.
        self.errors: list[SimulatorError] = []
        self.readable: Sequence[torch.Tensor] | None = None  # in place of the operands
        self._operands: Sequence[torch.Tensor] = ()

    def probe(
        self, ledger: torch.Tensor, arena: torch.Tensor, tensors: Sequence[torch.Tensor], *rest: Any
    ) -> None:
        self._with_operands(tensors, _probe, ledger, arena, tensors, *rest)

    def scan_held(
        self, ledger: torch.Tensor, arena: torch.Tensor, table: torch.Tensor, sizes: Sequence[int]
    ) -> None:
        held = [tensor for tensors, _, _ in read_table(table, sizes[0]) for tensor in tensors]
        self._with_operands(held, _scan_held, ledger, arena, table, sizes)

    def launch(self, name: str, grid: tuple[int, int, int], *arguments: Any) -> None:
        kernel = self.kernels[name]
        kernel.readable = self._operands if self.readable is None else self.readable
        try:
            with kernel.running(arguments):
                self.launchers[name](grid, *arguments)
        except SimulatorError as error:
            self.errors.append(error)
            raise
        finally:
            kernel.readable = ()

    def _with_operands(
        self, operands: Sequence[torch.Tensor], launch: Callable[..., None], *arguments: Any
    ) -> None:
        self._operands = operands
        try:
            launch(*arguments)
        finally:
            self._operands = ()


_simulation = functools.cache(Simulation)


@contextlib.contextmanager
def simulate(capability: int = 90) -> Iterator[Simulation]:
    """Inside the block the `triton` kernels are the compiled ones, with a GPU's grids.

    Raises the first error of any launch as the block ends.
    """
    simulation = _simulation(capability)
    simulation.errors.clear()
    with mock.patch.multiple(
        kernels,
        LAUNCHERS={name: functools.partial(simulation.launch, name) for name in _LAUNCHERS},
        probe=simulation.probe,
        scan_held=simulation.scan_held,
        INTERPRETED=True,  # which is what lets them take CPU tensors
        _describe=Describer(),
        _copiers=kernels.GPU_COPIERS,
    ):
        yield simulation
    if simulation.errors:
        raise simulation.errors[0]
