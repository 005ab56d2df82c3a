"""How a launch on the simulator fails."""


class SimulatorError(Exception):
    """A kernel could not be run to its end."""


class UnknownInstructionError(SimulatorError):
    """The kernel has PTX that the simulator would otherwise have to guess at."""


class KernelFaultError(SimulatorError):
    """The kernel did something that is undefined on a GPU."""
