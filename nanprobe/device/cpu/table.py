"""Reads a table of held launches. Like a GPU, it has only the operands' addresses."""

import ctypes
from collections.abc import Iterator, Sequence

import torch

from nanprobe.device import layout
from nanprobe.device.operands import field
from nanprobe.numerics.formats import DTYPES
from nanprobe.numerics.strides import span

_CALLERS_BITS = (1 << layout.WIDTH_SHIFT) - 1 | -1 << layout.NAME_SHIFT


def read_table(
    table: torch.Tensor, count: int
) -> Iterator[tuple[list[torch.Tensor], list[int], list[int]]]:
    """Give each launch's tensors, codes and call, or nothing if the table is not filled yet."""
    entries = table.numpy()[layout.ENTRIES :][: count * layout.ENTRY_WORDS].reshape(count, -1)
    for words in ((entries[entries[:, 0] != 0] ^ layout.TAG) >> 1).tolist():
        tensors, codes = [], []
        for position in range(words[layout.COUNT]):
            view = words[layout.OPERANDS_AT + position * layout.OPERAND_WORDS :]
            meta = view[layout.META]
            dtype, dims = DTYPES[field(meta, layout.DTYPE_SHIFT)], field(meta, layout.DIMS_SHIFT)
            shape, strides = view[layout.SIZES :][:dims], view[layout.STRIDES :][:dims]
            codes.append(meta & _CALLERS_BITS)
            if meta & layout.MAPPED:
                rows, choices, width = shape
                slots = view[layout.MAP_SLOTS], width
                tensors.append(_at(view[layout.ADDRESS], dtype, slots, (width, 1)))
                places = rows, choices
                tensors.append(_at(view[layout.MAP_ADDRESS], torch.int32, places, (choices, 1)))
                codes.append(layout.MAP << layout.KEEP_SHIFT)
            else:
                tensors.append(
                    _at(view[layout.ADDRESS], dtype, shape, strides, view[layout.OFFSET])
                )
        yield tensors, codes, words[: layout.COUNT]


def _at(
    address: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int = 0
) -> torch.Tensor:
    """View memory that someone else owns. `address` is that of the first element."""
    if 0 in shape:
        return torch.empty(offset, dtype=dtype, device="cpu").as_strided(shape, strides, offset)
    size = (offset + span(shape, strides)) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(address - offset * dtype.itemsize)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides, offset)
