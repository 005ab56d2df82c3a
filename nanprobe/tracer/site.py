"""A site: one watched call."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from nanprobe.device import layout, ops
from nanprobe.device.ledger import Buffers
from nanprobe.device.operands import OperandTable
from nanprobe.incident.snapshot import Snapshot

if TYPE_CHECKING:
    from nanprobe.tracer.step import StepBatch

Weights = Callable[[Snapshot], Mapping[str, torch.Tensor]]
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)(?:\.|$)")


def layer_index(path: str) -> int | None:
    """The decoder layer that a module's path lies in."""
    return int(match[1]) if (match := _LAYER.search(path)) else None


@dataclass(eq=False)
class Site:
    """Only numbers live on the device. The names, and all that never changes, stay here."""

    name: str
    kind: str
    backend: str
    operation: str  # names the reference
    operands: OperandTable
    space: int = layout.TOKENS
    scalars: dict[str, Any] = field(default_factory=dict)  # the same at every call
    step_scalars: "Callable[[StepBatch], dict[str, Any]] | None" = None  # override those
    value_names: tuple[str, ...] = ()  # of the integers that differ from call to call
    # The parameters that the bad rows used. The writer reads them, after the fault.
    weights: Weights | None = None
    # Finds a more exact origin in a snapshot.
    refine: "Callable[[Snapshot], tuple[Site, Snapshot]] | None" = None
    # A request whose cache is poisoned is bad here at every later step, and that is not news.
    expects_poison: bool = False
    # In every step, some site of each group must run. None for a site that may be skipped.
    group: str | None = None
    scans_output: bool = True  # False if some calls leave none to scan. It is then never clean
    unkept: tuple[str, ...] = ()  # operands that the call reads, and no snapshot can hold
    writer: "Site | None" = None  # the write to the KV cache that comes just before this call
    model: str = "target"
    page_size: int = 0
    pages_per_block: int = 1  # a kernel may read each of the engine's KV blocks as several pages
    index: int = -1
    _buffers: Buffers | None = None

    def bind(self, index: int, buffers: Buffers | None) -> None:
        """Until it has buffers, a site does nothing."""
        self.index, self._buffers = index, buffers

    def probe(
        self,
        tensors: Mapping[str, torch.Tensor | None],
        row_base: int = 0,
        values: Sequence[int] = (),
    ) -> None:
        """List outputs first. With no tensors, this only shows that the site runs.

        torch.compile traces this, so it must stay free of side effects and of tensor values.
        """
        buffers = self._buffers
        if buffers is None:
            return
        given, codes, known = [], [], self.operands.codes
        for name, tensor in tensors.items():
            if tensor is not None:
                given.append(tensor)
                codes.append(known[name])
        call = [self.index, self.space, row_base, int(self.expects_poison)]
        call += [self.page_size, self.pages_per_block, *values]
        ops.probe(buffers.ledger, buffers.arena, given, codes, call, buffers.kernels)
