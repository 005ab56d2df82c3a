"""Looks for a bad weight between the last clean site and one that was given NaN or Inf.

The weights are read to the host a piece at a time, under the same epoch rule as a snapshot's. So
this launches no kernel, and takes no device memory.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from nanprobe.device.cpu.scan import peak
from nanprobe.device.link import HostLink, WeightsChangedError
from nanprobe.diagnosis import WeightSearch
from nanprobe.errors import log_failure
from nanprobe.numerics.formats import FLOATS, non_finite
from nanprobe.numerics.strides import span_bytes, strided_view
from nanprobe.text import counted
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Hit

_SECONDS = 2.0
_PIECE = 1 << 24  # bytes at a time
_IN_PART = "bad in part"
_MAY_MASK = ("sink", "mask", "e_score_correction_bias")  # -inf switches something off


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: torch.Tensor
    never_zero: bool = False
    experts: list[int] | None = None  # the expert at each index of axis 0
    source_of: str | None = None  # for a scale that no kernel reads, its layer's path
    may_be_bypassed: bool = False  # a table that the input need not have come from

    @property
    def may_mask(self) -> bool:
        return any(word in self.name.rpartition(".")[2] for word in _MAY_MASK)

    @property
    def can_be_bad(self) -> bool:
        """Packed integers cannot hold a bad value, but their scales can."""
        return self.tensor.dtype in FLOATS and self.tensor.numel() > 0 and not self.tensor.is_meta


# Lists the weights that are used after the site of this name, or from the start, and before a site.
WeightsBetween = Callable[[str | None, Site], Iterable[Weight]]


def search_weights(link: HostLink, between: WeightsBetween, hit: Hit) -> WeightSearch:
    try:
        if link.epoch == hit.step.epoch:  # in mid-reload, even looking them up may fail
            return _search(link, between(hit.last_clean_site, hit.site), hit.step.epoch)
    except WeightsChangedError:
        pass
    except Exception:
        if link.epoch == hit.step.epoch:
            log_failure("the search for a bad weight")
            return WeightSearch([], [])
    return WeightSearch([], ["The weights before it were not read, as they changed meanwhile."])


def _search(link: HostLink, weights: Iterable[Weight], epoch: int) -> WeightSearch:
    here = [each for each in weights if each.can_be_bad and each.tensor.device == link.device]
    here.sort(key=lambda each: each.tensor.nbytes)  # so that a huge one crowds out no other
    deadline = time.monotonic() + _SECONDS
    faults, hints, read = {}, [], 0
    try:
        for weight in here:
            fault = _fault(link, weight, epoch, deadline)
            if fault == _IN_PART:
                hints.append(f"{weight.name} has bad rows, but the input need not be from those.")
            elif fault:
                faults[weight.name] = fault
            read += 1
    except TimeoutError:
        pass
    lines = [f"The parameter {name} is {fault}." for name, fault in faults.items()] + hints
    if read and not lines:
        lines.append(f"No bad value is in the {counted(read, 'weight')} read between the two.")
    if unread := [each.name for each in here[read:]]:
        lines.append(
            f"No time was left to read {counted(len(unread), 'weight')}, from {unread[0]}."
        )
    return WeightSearch(list(faults), lines)


def _fault(link: HostLink, weight: Weight, epoch: int, deadline: float) -> str | None:
    """Say what is wrong with a weight, but not where: an embedding's row is a token id."""
    tensor = torch.atleast_1d(weight.tensor.detach())
    tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    top, is_bad, has_sound_row = 0, False, not weight.may_be_bypassed
    for piece in tensor.split(max(1, _PIECE // tensor[0].nbytes)):
        if time.monotonic() > deadline:
            raise TimeoutError
        data = link.read(span_bytes(piece), epoch)
        copy = strided_view(data, piece.dtype, piece.shape, piece.stride())
        top = max(top, peak(copy, allow_mask=weight.may_mask))
        is_bad = top >= FLOATS[tensor.dtype].limit
        if is_bad and not weight.may_be_bypassed:
            return "non-finite"
        has_sound_row = has_sound_row or not non_finite(copy).reshape(len(copy), -1).any(1).all()
        if is_bad and has_sound_row:
            return _IN_PART
    if is_bad:
        return "non-finite"
    return "zero" if weight.never_zero and not top else None
