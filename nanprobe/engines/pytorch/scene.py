"""What is known at the moment of a hit, and the verdict that is reached on it."""

from dataclasses import dataclass, field

from torch import Tensor

from nanprobe.engines.pytorch.calls import Call
from nanprobe.engines.pytorch.origins import Made, Origins
from nanprobe.engines.pytorch.plan import Watched
from nanprobe.engines.pytorch.state import States
from nanprobe.engines.pytorch.values import Found
from nanprobe.engines.pytorch.weights import Weight
from nanprobe.operations.common.diagnosis import Finding
from nanprobe.tracer.step import Step


@dataclass(frozen=True)
class Scene:
    step: Step
    finished: list[Call]  # since the last sound scan, in the order in which they returned
    running: list[Call]  # outermost first. If none has finished, the last was given the bad value
    states: States
    origins: Origins | None
    ran: set[str]  # the paths of the modules that have returned in this step
    last_clean: str | None


@dataclass(frozen=True)
class Trail:
    """The first bad tensor, the call that returned or was given it, and the calls around that.

    Each has the arguments that it was called with, whatever it has done to them since.
    """

    bad: Tensor
    calls: list[Call]  # innermost first

    @property
    def first(self) -> Call:
        return self.calls[0]


@dataclass(frozen=True)
class Verdict:
    """Whom to blame. With no finding and no operation, the call's snapshot decides the cause."""

    call: Call
    finding: Finding | None = None
    watched: Watched | None = None  # if not the call's own module
    made: Made | None = None
    given: Found | None = None  # what was already bad when the model got it
    weights: list[Weight] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
