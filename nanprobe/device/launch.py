"""Turns a probe's tensors into the words that describe them.

The cold path writes these words to the arena. That is how the host learns the shapes of a call
that ran inside a CUDA graph, where no Python saw it.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from nanprobe.device import layout
from nanprobe.device.operands import field
from nanprobe.numerics.formats import DTYPES, FLOATS

_MIN_PACKED_ROW_BYTES = 256
_RULE_BITS = 15 << layout.RULE_SHIFT
_HAZARD = layout.HAZARD << layout.RULE_SHIFT
_IS_INPUT = layout.BAD_INPUT << layout.FLAG_SHIFT
_KEPT_DTYPES = frozenset(DTYPES)


class Launch(NamedTuple):
    """The arguments of one probe launch. The operands that are scanned come first."""

    tensors: list[torch.Tensor]
    codes: list[int]
    scans: int

    def call_words(self, call: Sequence[int], budget: int) -> list[int]:
        padding = [0] * (layout.COUNT - len(call))
        return [*call, *padding, len(self.codes), budget, *_places(tuple(self.codes))]

    def operand_words(self) -> list[int]:
        words: list[int] = []
        for tensor, code in zip(self.tensors, self.codes, strict=True):
            meta, limit, geometry = describe(code, tensor.dtype, tensor.shape, tensor.stride())
            words += (tensor.data_ptr(), meta, limit, int(tensor.storage_offset()), *geometry)
        return words + [0] * (layout.MAX_OPERANDS * layout.OPERAND_WORDS - len(words))


def choose_scans(tensors: Sequence[torch.Tensor], codes: Sequence[int]) -> list[int]:
    """Choose which tensors to scan, by position. Outputs must be listed before inputs."""
    if len(tensors) > layout.MAX_OPERANDS:
        raise ValueError(f"a probe takes at most {layout.MAX_OPERANDS} tensors")
    positions, addresses = [], []
    for position, code in enumerate(codes):
        if code & _RULE_BITS and (tensor := tensors[position]).dtype in FLOATS and tensor.numel():
            address = tensor.data_ptr()
            # An op that works in place has overwritten its input, which then proves nothing.
            if not (code & _IS_INPUT and address in addresses):
                positions.append(position)
                addresses.append(address)
    if len(positions) > layout.MAX_SCANS:
        raise ValueError(f"a probe scans at most {layout.MAX_SCANS} tensors")
    return positions


def arrange(tensors: Sequence[torch.Tensor], codes: Sequence[int]) -> Launch:
    scans = choose_scans(tensors, codes)
    launch = Launch(
        [with_rows(tensors[at]) for at in scans], [codes[at] for at in scans], len(scans)
    )
    for position, tensor in enumerate(tensors):
        is_hazard = codes[position] & _RULE_BITS == _HAZARD  # only ever scanned, never kept
        if position not in scans and tensor.dtype in _KEPT_DTYPES and not is_hazard:
            launch.tensors.append(with_rows(tensor))
            launch.codes.append(codes[position] & ~_RULE_BITS)
    return launch


def split_map(
    tensors: Sequence[torch.Tensor], codes: Sequence[int]
) -> tuple[Sequence[torch.Tensor], Sequence[int], torch.Tensor | None]:
    """Take the first operand's map out of a probe's tensors, if it has one."""
    if len(codes) < 2 or field(codes[1], layout.KEEP_SHIFT) != layout.MAP:
        return tensors, codes, None
    slots, places, *others = tensors
    is_plain = all(each.dim() == 2 and each.is_contiguous() for each in (slots, places))
    if not is_plain or places.dtype != torch.int32:
        raise ValueError("slots and their map must be contiguous matrices, and the map int32")
    return [slots, *others], [codes[0], *codes[2:]], places


def with_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Reshape a tensor to a number of axes that a launch can describe."""
    if 0 < (dims := tensor.dim()) <= layout.MAX_DIMS:
        return tensor
    return tensor.flatten(layout.MAX_DIMS - 1) if dims else tensor.view(1)


@functools.lru_cache(maxsize=1024)
def _places(codes: tuple[int, ...]) -> list[int]:
    kinds = [field(code, layout.KEEP_SHIFT) for code in codes]
    return [kinds.index(kind) + 1 if kind in kinds else 0 for kind in range(layout.WHOLE)]


@functools.lru_cache(maxsize=1024)
def describe(
    code: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, int, tuple[int, ...]]:
    """Compute an operand's META, LIMIT, SIZES and STRIDES words."""
    meta = (
        code
        | dtype.itemsize << layout.WIDTH_SHIFT
        | DTYPES.index(dtype) << layout.DTYPE_SHIFT
        | len(shape) << layout.DIMS_SHIFT
    )
    columns = math.prod(shape[1:])
    is_worth_it = strides[0] == columns or columns * dtype.itemsize >= _MIN_PACKED_ROW_BYTES
    if has_contiguous_rows(shape, strides) and dtype.itemsize <= 4 and is_worth_it:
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


def has_contiguous_rows(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    columns = 1
    for size, stride in zip(shape[:0:-1], strides[:0:-1], strict=True):
        if size != 1 and stride != columns:
            return False
        columns *= size
    return True
