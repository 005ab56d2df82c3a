"""Turns a probe's tensors into the words that describe them.

The cold path writes these words to the arena. That is how the host learns the shapes of a call
that ran inside a CUDA graph, where no Python saw it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from nanprobe.device import layout
from nanprobe.device.operands import field
from nanprobe.numerics.formats import DTYPES, FLOATS

_MIN_PACKED_ROW_BYTES = 256
_RULE_BITS = 15 << layout.RULE_SHIFT


class Launch(NamedTuple):
    """Operands in launch order: the scanned ones first."""

    tensors: list[torch.Tensor]
    codes: list[int]
    scans: int

    def call_words(self, call: Sequence[int], budget: int) -> list[int]:
        kinds = [field(code, layout.KEEP_SHIFT) for code in self.codes]
        places = [kinds.index(kind) + 1 if kind in kinds else 0 for kind in range(layout.WHOLE)]
        return [*call, *[0] * (layout.COUNT - len(call)), len(kinds), budget, *places]

    def operand_words(self) -> list[int]:
        words: list[int] = []
        for tensor, code in zip(self.tensors, self.codes, strict=True):
            meta, limit, geometry = _describe(code, tensor.dtype, tensor.shape, tensor.stride())
            words += (tensor.data_ptr(), meta, limit, int(tensor.storage_offset()), *geometry)
        return words + [0] * (layout.MAX_OPERANDS * layout.OPERAND_WORDS - len(words))


def arrange(tensors: Sequence[torch.Tensor], codes: Sequence[int]) -> Launch:
    """Decide what is scanned. Outputs must be listed before inputs."""
    if len(tensors) > layout.MAX_OPERANDS:
        raise ValueError(f"a probe takes at most {layout.MAX_OPERANDS} tensors")
    scanned: list[tuple[torch.Tensor, int]] = []
    others: list[tuple[torch.Tensor, int]] = []
    addresses = set()
    for tensor, code in zip(tensors, codes, strict=True):
        if tensor.dim() == 0:
            tensor = tensor.view(1)
        elif tensor.dim() > layout.MAX_DIMS:
            tensor = tensor.flatten(layout.MAX_DIMS - 1)
        is_input = field(code, layout.FLAG_SHIFT) == layout.BAD_INPUT
        # An op that works in place has overwritten its input, which then proves nothing.
        overwritten = is_input and tensor.data_ptr() in addresses
        if code & _RULE_BITS and tensor.dtype in FLOATS and tensor.numel() and not overwritten:
            scanned.append((tensor, code))
            addresses.add(tensor.data_ptr())
        elif tensor.dtype in DTYPES:
            others.append((tensor, code & ~_RULE_BITS))
    if len(scanned) > layout.MAX_SCANS:
        raise ValueError(f"a probe scans at most {layout.MAX_SCANS} tensors")
    ordered = scanned + others
    return Launch([each for each, _ in ordered], [code for _, code in ordered], len(scanned))


@functools.lru_cache(maxsize=1024)
def _describe(
    code: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, int, tuple[int, ...]]:
    meta = (
        code
        | dtype.itemsize << layout.WIDTH_SHIFT
        | DTYPES.index(dtype) << layout.DTYPE_SHIFT
        | len(shape) << layout.DIMS_SHIFT
    )
    if has_packed_rows(shape, strides, dtype.itemsize):
        meta |= layout.PACKED
    limit = 0
    if form := FLOATS.get(dtype):
        limit = form.limit
        meta |= layout.UNSIGNED * form.unsigned
        meta |= layout.NEGATIVE_ZERO_IS_NAN * form.negative_zero_is_nan
        if form.has_inf and field(code, layout.RULE_SHIFT) in (layout.MASKED, layout.CANDIDATES):
            meta |= layout.ALLOW_MASK
    missing = layout.MAX_DIMS - len(shape)
    return meta, limit, (*shape, *[1] * missing, *strides, *[0] * missing)


def has_packed_rows(shape: tuple[int, ...], strides: tuple[int, ...], width: int) -> bool:
    columns = 1
    for size, stride in zip(shape[:0:-1], strides[:0:-1], strict=True):
        if size != 1 and stride != columns:
            return False
        columns *= size
    return width <= 4 and (strides[0] == columns or columns * width >= _MIN_PACKED_ROW_BYTES)
