"""Runs compiled Triton kernels on a CPU, with checks. See docs/internals/simulator.md."""

from ptxsim.errors import KernelFaultError, SimulatorError, UnknownInstructionError
from ptxsim.kernel import Simulated

__all__ = ["KernelFaultError", "Simulated", "SimulatorError", "UnknownInstructionError"]
