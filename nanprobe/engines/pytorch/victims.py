"""Tells a new fault from a forward that only inherits the one before it.

A decoder inherits from its encoder, and each generated token from the cache that the first bad one
left. `generate` copies those tensors on the way, so they are known by their damage, not their id.
"""

from typing import Any

import torch
from torch import Tensor

from nanprobe.engines.pytorch import values
from nanprobe.engines.pytorch.plan import Watched
from nanprobe.engines.pytorch.scene import Verdict
from nanprobe.engines.pytorch.weights import Weights
from nanprobe.incident import Cause


class Victims:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        # These three are about the bad steps since the last healthy one.
        self._entry: Watched | None = None  # the module that was called in the latest
        self._damage: set[tuple[torch.Size, int]] = set()  # of what they left
        self._faults: set[tuple[Watched, Cause | None]] = set()
        self._blamed: set[str] = set()  # weights
        self._spoilt: set[str] = set()  # buffers that a bad step wrote to, as a batch norm does

    @property
    def is_after_a_fault(self) -> bool:
        return self._entry is not None

    def is_victim(self, verdict: Verdict, entry: Watched) -> bool:
        cause = verdict.finding.cause if verdict.finding else None
        if names := {each.name for each in verdict.weights}:
            self._blamed |= names - self._spoilt
            return names <= self._spoilt
        fault = verdict.call.watched, cause
        if verdict.given and self._entry and fault not in self._faults:
            damage = _damage_of(verdict.given.value)
            if damage & self._damage or (cause is Cause.BAD_INPUT and entry is not self._entry):
                self._damage |= damage
                return True
        self._faults.add(fault)
        return False

    def end_bad_step(self, entry: Watched, left: Any) -> None:
        """Note the damage in what a bad step left: its result, and the state that it was given."""
        self._entry = entry
        for found in values.floats_in(left):
            if not values.is_finite(found.value):
                self._damage |= _damage_of(found.value)
        self._spoilt = {each.name for each in self._weights.gone_bad("buffer")} - self._blamed

    def end_healthy_step(self) -> None:
        if self._entry:
            self._entry, self._damage, self._faults = None, set(), set()


def _damage_of(tensor: Tensor) -> set[tuple[torch.Size, int]]:
    """Give a sample's shape, with the number of bad values in each sample that has some."""
    flags = torch.atleast_1d(values.damage(tensor))
    counts = flags.reshape(len(flags), -1).sum(1).tolist()
    return {(flags.shape[1:], count) for count in counts if count}
