"""Arithmetic on strided layouts."""

from collections.abc import Mapping, Sequence

import torch


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from a tensor's first to its last, the gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def span_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View all the memory that a tensor spans as flat uint8."""
    length = span(tensor.shape, tensor.stride())
    return tensor.detach().as_strided((length,), (1,)).view(torch.uint8)


def strided_view(
    data: torch.Tensor,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
) -> torch.Tensor:
    """View flat bytes as a tensor that starts `offset` bytes in."""
    length = span(shape, strides) * dtype.itemsize
    if length == 0:
        return torch.empty(tuple(shape), dtype=dtype)
    return data[offset : offset + length].view(dtype).as_strided(tuple(shape), tuple(strides))


def overlapping(ranges: Mapping[str, tuple[int, int]]) -> list[tuple[int, int, list[str]]]:
    """Merge named half-open ranges that overlap. Gives each group's start, stop and names."""
    groups: list[tuple[int, int, list[str]]] = []
    for name, (start, stop) in sorted(ranges.items(), key=lambda item: item[1]):
        if groups and start < groups[-1][1]:
            first, last, names = groups.pop()
            groups.append((first, max(last, stop), [*names, name]))
        else:
            groups.append((start, stop, [name]))
    return groups
