"""Finds the bad tensors that came into a step from outside, and tells state from mere input."""

import torch
from torch import Tensor

from nanprobe.engines.pytorch import values
from nanprobe.engines.pytorch.calls import Call
from nanprobe.engines.pytorch.scene import Scene, Trail, Verdict
from nanprobe.incident import Cause
from nanprobe.operations.common.diagnosis import Finding


def given_bad(scene: Scene, trail: Trail) -> dict[values.Memory, Verdict]:
    """Make a verdict for each, in case it proves to be the cause. The likeliest comes first."""
    entry = trail.calls[-1]
    came_finite, came_unknown = scene.states.earlier(), scene.states.unproven()
    arguments = {call: [*call.arguments()] for call in trail.calls}
    receivers: dict[values.Memory, Call] = {}  # the innermost call that had each
    for call, found in ((call, x) for call, each in arguments.items() for _, x in each):
        receivers.setdefault(values.memory_of(found.value), call)
    # State is handed back: beside a call's first result, or in a list that it was given.
    returned = {each.value.shape for call in trail.calls for each in call.outputs(())[1:]}
    returned |= {shape for call in trail.calls for shape in call.stored}
    # The model may get a cache by one way and its layers by another.
    inner = [(1, x) for call in trail.calls[:-1] for _, x in arguments[call] if x.is_in_object]
    verdicts: dict[values.Memory, Verdict] = {}
    for place, found in sorted(
        arguments[entry] + inner, key=lambda x: not values.is_bad(x[1].value)
    ):
        tensor, memory = found.value, values.memory_of(found.value)
        is_input = place == 0 and entry.input is not None
        is_from_this_step = (
            memory in came_finite
            or (found.is_in_object and memory not in came_unknown)
            or (is_input and entry.had_sound_input)
        )
        if memory in verdicts or is_from_this_step or values.is_finite(tensor):
            continue
        is_state = place > 0 and (found.is_in_object or _comes_back(tensor, returned))
        if is_state or is_input or values.is_bad(tensor):  # or else it is a mask
            line = (
                f"{entry.watched.name} was given {values.count_bad(tensor)} in {found.name}, of "
                f"shape {[*tensor.shape]}. The first is at index {values.first_bad(tensor)}."
            )
            finding = Finding(Cause.CACHE if is_state else Cause.BAD_INPUT, [line])
            call = receivers[memory] if is_state else trail.first
            verdicts[memory] = Verdict(call, finding, given=found)
    return verdicts


def _comes_back(tensor: Tensor, returned: set[torch.Size]) -> bool:
    """Whether something is handed back in its shape, or longer along one axis."""
    alike = (shape for shape in returned if len(shape) == tensor.dim())
    changes = ([a - b for a, b in zip(x, tensor.shape, strict=True) if a != b] for x in alike)
    return any(len(change) <= 1 and sum(change) >= 0 for change in changes)
