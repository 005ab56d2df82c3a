"""A watched module's call, and what can be told from its arguments and its result alone."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from nanprobe.engines.pytorch import state, values
from nanprobe.engines.pytorch.plan import Watched
from nanprobe.engines.pytorch.values import Found

NEAR = 8  # a magnitude within this factor of the dtype's limit may have overflowed


@dataclass(eq=False, slots=True)
class Call:
    watched: Watched
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state_before: state.Copy
    is_followed: bool  # operation by operation
    # Its first argument was scanned on the way in, so it does not matter if it is overwritten.
    had_sound_input: bool = False
    result: Any = None
    has_returned: bool = False
    stored: tuple[torch.Size, ...] = ()  # the shapes of what it put into its arguments

    def rewind(self, before: state.Copy) -> None:
        """Give it back the arguments that it was called with."""
        now = [found.value for _, found in self.arguments()]
        self.args, named = state.rewound((self.args, (*self.kwargs.values(),)), before)
        self.kwargs = dict(zip(self.kwargs, named, strict=True))
        old = {values.memory_of(found.value) for _, found in self.arguments()}
        self.stored += tuple(each.shape for each in now if values.memory_of(each) not in old)

    @property
    def input(self) -> Tensor | None:
        return values.first_float(self.args, self.kwargs)

    def outputs(self, skip: Container[int]) -> list[Found]:
        return list(values.floats_in(self.result, "the result", skip))

    def arguments(self) -> Iterator[tuple[int, Found]]:
        """Yield each float tensor that it was given, after the place of its argument."""
        names = [*(f"argument {at}" for at in range(len(self.args))), *self.kwargs]
        given = [*self.args, *self.kwargs.values()]
        for place, (name, value) in enumerate(zip(names, given, strict=True)):
            if not isinstance(value, float):  # a setting, which may well be infinite
                yield from ((place, found) for found in values.floats_in(value, name))

    def bad_argument(self) -> Found | None:
        """Find a bad tensor that it was handed directly, and not inside a cache."""
        has_input = self.input is not None
        for place, found in self.arguments():
            is_input = has_input and place == 0
            if found.is_in_object or (is_input and self.had_sound_input):
                continue
            if is_bad_input(self.watched, found.value) if is_input else values.is_bad(found.value):
                return found
        return None

    def may_have_overflowed_downwards(self, output: Tensor, *, is_masker: bool) -> bool:
        """Whether -Inf is new in its first result, and that is activations and so hardly a mask.

        A module that is known to make masks is doubted only where values near the dtype's limit.
        """
        if values.extremes(output)[0] != -math.inf or (is_masker and not self.nears_limit(output)):
            return False
        if self.watched.is_weighted:
            return True
        given = self.input
        is_alike = given is not None and given.shape == output.shape
        return is_alike and (self.had_sound_input or values.is_finite(cast(Tensor, given)))

    def nears_limit(self, output: Tensor) -> bool:
        peak = max(values.finite_peak(each) for each in (output, self.input) if each is not None)
        return peak * NEAR >= torch.finfo(output.dtype).max


def is_bad_input(watched: Watched, tensor: Tensor) -> bool:
    return not values.is_finite(tensor) if watched.is_weighted else values.is_bad(tensor)
