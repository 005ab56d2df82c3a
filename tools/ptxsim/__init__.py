"""Runs compiled Triton kernels on a CPU, and checks bounds and races. See docs/simulator.md."""

from ptxsim.errors import KernelFaultError, SimulatorError, UnknownInstructionError
from ptxsim.kernel import Simulated

__all__ = ["KernelFaultError", "Simulated", "SimulatorError", "UnknownInstructionError"]
