"""Finds the operands that are views of one buffer, as those of a fused projection are."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from nanprobe.numerics.formats import FLOATS, as_integers
from nanprobe.numerics.strides import overlapping, span, span_bytes


@dataclass(frozen=True)
class Buffer:
    flat: torch.Tensor  # from the first operand's start to the last one's end
    offsets: dict[str, int]  # of each operand in it


def buffers(tensors: Mapping[str, torch.Tensor]) -> list[Buffer]:
    """Group the floats of one dtype whose memory overlaps. Any other tensor is a group alone."""
    kinds: dict[object, dict[str, tuple[int, int]]] = {}
    for name, tensor in tensors.items():
        start = int(tensor.storage_offset())
        kind = (tensor.untyped_storage().data_ptr(), tensor.dtype)
        ranges = kinds.setdefault(kind if tensor.dtype in FLOATS and tensor.numel() else name, {})
        ranges[name] = start, start + span(tensor.shape, tensor.stride())
    return [
        Buffer(
            tensors[names[0]].as_strided((stop - start,), (1,)),
            {name: ranges[name][0] - start for name in names},
        )
        for ranges in kinds.values()
        for start, stop, names in overlapping(ranges)
    ]


def rejoined(
    copies: Mapping[str, torch.Tensor], originals: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Put copies of some rows into one buffer again, wherever their originals shared one."""
    found = dict(copies)
    for buffer in buffers(originals):
        own = {name: copies[name] for name in buffer.offsets}
        if len(own) < 2:
            continue
        ends = (buffer.offsets[name] + span(x.shape, x.stride()) for name, x in own.items())
        flat = buffer.flat.new_zeros(max(ends))
        views = {n: flat.as_strided(x.shape, x.stride(), buffer.offsets[n]) for n, x in own.items()}
        for as_bits in (span_bytes, as_integers):  # gaps first, since an operand may lie in one
            for name, view in views.items():
                as_bits(view).copy_(as_bits(own[name]))
        # Operands that were cut along different axes may now collide.
        if all(torch.equal(as_integers(views[name]), as_integers(own[name])) for name in own):
            found |= views
    return found
