"""A site: one watched call."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from nanprobe.device import layout, ops
from nanprobe.device.ledger import Buffers
from nanprobe.device.operands import OperandTable
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.spec import Operation

if TYPE_CHECKING:
    from nanprobe.tracer.step import StepBatch

Weights = Callable[[Snapshot], Mapping[str, torch.Tensor]]
_AS_IN_OPERATION = OperandTable(())
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)(?:\.|$)")


def layer_index(path: str) -> int | None:
    """Find the number of the decoder layer in a module's path."""
    return int(match[1]) if (match := _LAYER.search(path)) else None


@dataclass(eq=False)
class Site:
    """One watched call. The device knows it only by its index, and all else is kept here.

    Give everything when you make it. Only what the engine decides anew in each call, such as a
    scale or the page size, is set later, just before `probe`.
    """

    name: str
    operation: Operation
    backend: str
    _: KW_ONLY
    kind: str = ""  # if it is not the operation's own
    operands: OperandTable = _AS_IN_OPERATION
    space: int = layout.TOKENS  # what its rows are
    scalars: dict[str, Any] = field(default_factory=dict)  # the call's arguments, for a snapshot
    step_scalars: "Callable[[StepBatch], dict[str, Any]] | None" = None  # these override them
    value_names: tuple[str, ...] = ()  # for the `values` of `probe`, which differ between calls
    weights: Weights | None = None  # names the weights to save. It is called after a hit
    # Looks into a snapshot, and returns a more exact site or a tidier snapshot.
    refine: "Callable[[Site, Snapshot], tuple[Site, Snapshot]] | None" = None
    finish: Callable[[Snapshot], Snapshot] | None = None  # like `refine`, once it has the weights
    # It reads the KV cache, so a request that was hit goes bad here again at every later step.
    expects_poison: bool = False
    # In every step, some site of each group must run. None for a site that may be skipped.
    group: str | None = None
    scans_output: bool = True  # if not, it is never named as the last clean site
    unkept: tuple[str, ...] = ()  # operands that the call reads, and no snapshot can hold
    writer: "Site | None" = None  # the write to the KV cache that comes just before this call
    feeds: "Site | None" = None  # for POOLED rows, the site at which each replica gets its own back
    model: str = "target"
    page_size: int = 0
    pages_per_block: int = 1  # a kernel may read each of the engine's KV blocks as several pages
    index: int = -1
    _buffers: Buffers | None = None

    def __post_init__(self) -> None:
        self.kind = self.kind or self.operation.kind.name
        if self.operands is _AS_IN_OPERATION:
            self.operands = OperandTable(self.operation.operands)

    def bind(self, index: int, buffers: Buffers | None) -> None:
        """Give the site its place in the ledger. Without buffers, it does nothing."""
        self.index, self._buffers = index, buffers

    def ignore_rows(self, start: int, stop: int) -> None:
        """Keep these rows out of this step's scans, at every site that has the same row space."""
        if self._buffers is not None:
            self._buffers.mark(self.space, start, stop, layout.MARK_IGNORED)

    def probe(
        self,
        tensors: Mapping[str, torch.Tensor | None],
        row_base: int = 0,
        values: Sequence[int] = (),
    ) -> None:
        """Scan these operands, outputs first. With none, only note that the site ran.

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
        ops.watch(buffers.ledger, buffers.arena, given, codes, call, buffers.kernels)
