"""The healthy path: one integer maximum over a range of a tensor.

An element's key is its sign-masked bits plus one, so a key above the format's limit is not
finite. An allowed -inf has key 0, so a maximum of 0 means that no candidate is left.
"""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.words import View, columns_of, field, has, integer

_VECTOR_WORDS = tl.constexpr(2048)
_GATHERED = tl.constexpr(256)


@triton.jit
def peak(view: View, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The largest key among elements `start` to `stop`, counted in row-major order."""
    width = field(view, layout.WIDTH_SHIFT)
    columns = columns_of(view)
    row_stride = view[layout.STRIDES]
    packed = has(view, layout.PACKED)
    best = integer(0)
    at = start
    while at < stop:
        row = at // columns
        column = at - row * columns
        address = view[layout.ADDRESS] + (row * row_stride + column) * width
        count = stop - at
        if packed & (row_stride != columns):
            count = tl.minimum(count, columns - column)
        unaligned = -address & 15
        vectors = (count * width) >> 4
        if packed & (unaligned == 0) & (vectors > 0):
            best = tl.maximum(best, _vector_peak(view, address, vectors))
            count = (vectors << 4) // width
        else:
            count = tl.minimum(count, _GATHERED)
            if packed & (unaligned >= width):
                count = tl.minimum(count, unaligned // width)
            best = tl.maximum(best, _gathered_peak(view, at, count))
        at += count
    return best


@triton.jit
def is_empty(view: View, row: tl.tensor) -> tl.tensor:
    """Whether a row is all -inf. A healthy row answers at its first candidate."""
    at = row * columns_of(view)
    stop = at + columns_of(view)
    best = integer(0)
    while (best == 0) & (at < stop):
        best = peak(view, at, tl.minimum(at + _VECTOR_WORDS, stop))
        at += _VECTOR_WORDS
    return best == 0


@triton.jit
def _keys(view: View, bits: tl.tensor) -> tl.tensor:
    sign = integer(1) << (8 * tl.minimum(field(view, layout.WIDTH_SHIFT), 4) - 1)
    limit = view[layout.LIMIT]
    mask = tl.where(has(view, layout.UNSIGNED), 2 * sign, sign) - 1
    # One pattern may be special. Where none is, zero stands in, with its ordinary key.
    zero_is_nan = has(view, layout.NEGATIVE_ZERO_IS_NAN)
    allow_mask = has(view, layout.ALLOW_MASK)
    special = tl.where(zero_is_nan, sign, tl.where(allow_mask, sign | limit, 0))
    special_key = tl.where(zero_is_nan, limit + 1, tl.where(allow_mask, 0, 1))
    ordinary = (bits & mask.to(tl.uint32)) + 1
    return tl.where(bits == special.to(tl.uint32), special_key.to(tl.uint32), ordinary)


@triton.jit
def _vector_peak(view: View, address: tl.tensor, vectors: tl.tensor) -> tl.tensor:
    """Whole aligned 16-byte vectors, loaded as 32-bit words whatever the format."""
    width = field(view, layout.WIDTH_SHIFT)
    lanes = tl.arange(0, _VECTOR_WORDS)
    best = tl.zeros((_VECTOR_WORDS,), tl.uint32)
    while vectors > 0:
        pointer = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16)
        inside = lanes < tl.minimum(vectors, _VECTOR_WORDS // 4).to(tl.int32) * 4
        words = tl.load(pointer + lanes, mask=inside, other=0)
        if width == 2:
            keys = tl.maximum(_keys(view, words & 0xFFFF), _keys(view, words >> 16))
        elif width == 4:
            keys = _keys(view, words)
        else:
            keys = _keys(view, words >> 24)
            for shift in tl.static_range(0, 24, 8):
                keys = tl.maximum(keys, _keys(view, (words >> shift) & 0xFF))
        best = tl.where(inside, tl.maximum(best, keys), best)
        address += _VECTOR_WORDS * 4
        vectors -= _VECTOR_WORDS // 4
    return tl.max(best).to(tl.int64)


@triton.jit
def _gathered_peak(view: View, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A few elements at any strides and alignment."""
    lanes = tl.arange(0, _GATHERED)
    inside = lanes < count
    index = start + lanes
    offset = tl.zeros((_GATHERED,), tl.int64)
    for axis in tl.static_range(tl.constexpr(layout.MAX_DIMS - 1), 0, -1):
        size = view[layout.SIZES + axis]
        if size > 1:
            outer = index // size
            offset += (index - outer * size) * view[layout.STRIDES + axis]
            index = outer
    width = field(view, layout.WIDTH_SHIFT)
    address = view[layout.ADDRESS] + (offset + index * view[layout.STRIDES]) * width
    if width == 1:
        bits = tl.load(address.to(tl.pointer_type(tl.uint8)), mask=inside, other=0).to(tl.uint32)
    elif width == 2:
        bits = tl.load(address.to(tl.pointer_type(tl.uint16)), mask=inside, other=0).to(tl.uint32)
    else:
        top = address + width - 4  # a float64 keeps its exponent in its second half
        bits = tl.load(top.to(tl.pointer_type(tl.uint32)), mask=inside, other=0)
    return tl.max(tl.where(inside, _keys(view, bits), 0)).to(tl.int64)
