"""Reads a model's weights and scales on the device, within a time limit."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanprobe.numerics.formats import FLOATS, magnitudes
from nanprobe.text import numbered
from nanprobe.tracer.writer.weights import Weight

SECONDS = 2.0
_PIECE = 1 << 24  # elements at a time: the masked copy is the check's only allocation of any size


@dataclass
class Report:
    faults: list[str] = field(default_factory=list)
    unread: int = 0  # tensors for which no time was left


class Scanner:
    """Checks weights. It remembers which held values, so as to notice one that turns to zeros."""

    def __init__(self, seconds: float = SECONDS) -> None:
        self._seconds = seconds
        self._were_filled: set[str] = set()

    @torch.inference_mode()
    def run(self, weights: Iterable[Weight]) -> Report:
        entries = [each for each in weights if each.can_be_bad]
        entries.sort(key=lambda each: each.tensor.nbytes)  # so scales are never crowded out
        deadline = time.monotonic() + self._seconds
        report, found = Report(), []
        for index, entry in enumerate(entries):
            if time.monotonic() > deadline:
                report.unread = len(entries) - index
                break
            found += [(entry, fault) for fault in self._faults(entry)]
        # The checkpoint's own name for a bad scale helps, but alone it may be unused memory.
        layers = {entry.name.rpartition(".")[0] for entry, _ in found if not entry.source_of}
        report.faults = [fault for entry, fault in found if entry.source_of in {None, *layers}]
        return report

    def _faults(self, entry: Weight) -> Iterator[str]:
        peaks = _peaks(entry)
        if (bad := peaks >= FLOATS[entry.tensor.dtype].limit).any():
            yield f"{entry.name} is non-finite{_whose(entry, bad)}"
        elif entry.never_zero and (peaks == 0).any():
            yield f"{entry.name} is zero{_whose(entry, peaks == 0)}"
        elif peaks.any():
            self._were_filled.add(entry.name)
        elif entry.name in self._were_filled and not entry.source_of:
            yield f"{entry.name} has turned to zeros"


def _peaks(entry: Weight) -> Tensor:
    """Fetch the largest sign-masked bits at each index of axis 0 to the host."""
    tensor = torch.atleast_1d(entry.tensor)
    pieces = tensor.unsqueeze(-1).split(max(1, _PIECE // tensor[0].numel()))
    axes = tuple(range(1, tensor.dim() + 1))
    peaks = [magnitudes(piece, allow_mask=entry.may_mask).amax(axes) for piece in pieces]
    return torch.cat(peaks).cpu().long()


def _whose(entry: Weight, wrong: Tensor) -> str:
    if entry.experts is None:
        return ""
    return f" for {numbered('expert', [entry.experts[at] for at in wrong.nonzero()[:, 0]])}"
