"""Puts nanprobe's own two kernels on the simulator."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from nanprobe.device import kernels
from nanprobe.device.kernels import entry
from ptxsim.errors import SimulatorError
from ptxsim.kernel import Simulated

_launch_probe = kernels.probe


class Simulation:
    """The probe may read its operands, and write only the ledger and the arena."""

    def __init__(self, capability: int) -> None:
        self.begin = Simulated(entry.begin_kernel, capability)
        self.probe = Simulated(entry.probe_kernel, capability)
        # The op keeps every exception from its caller, so a test must look here.
        self.errors: list[SimulatorError] = []
        self.readable: Sequence[torch.Tensor] | None = None  # in place of the operands

    def launch_probe(
        self, ledger: torch.Tensor, arena: torch.Tensor, tensors: Sequence[torch.Tensor], *rest: Any
    ) -> None:
        self.probe.readable = tensors if self.readable is None else self.readable
        try:
            _launch_probe(ledger, arena, tensors, *rest)
        except SimulatorError as error:
            self.errors.append(error)
            raise
        finally:
            self.probe.readable = ()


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
        begin_kernel=simulation.begin,
        probe_kernel=simulation.probe,
        probe=simulation.launch_probe,
        INTERPRETED=True,  # which is what lets them take CPU tensors
        _MAX_PROGRAMS=kernels.GPU_PROGRAMS,
        _constants=functools.cache(kernels._constants.__wrapped__),  # they depend on that number
    ):
        yield simulation
    if simulation.errors:
        raise simulation.errors[0]
