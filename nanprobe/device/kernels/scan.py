"""The healthy path: one integer maximum over a range of a tensor.

An element's key is its sign-masked bits plus one, so a key above the format's limit is not
finite. An allowed -inf has key 0, so a maximum of 0 means that no candidate is left.
"""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.words import View, columns_of, field, has, integer, slot_of

# Each of a program's 128 threads has eight 16-byte loads in flight.
_LOADS, _LOAD_WORDS = tl.constexpr(8), tl.constexpr(layout.TILE_BYTES // 8 // 4)
TILE_BYTES, GATHERED = tl.constexpr(layout.TILE_BYTES), tl.constexpr(layout.GATHERED)


@triton.jit(noinline=True)
def peak(view: View, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The largest key among elements `start` to `stop`, counted in row-major order.

    Like the rest of the cold path it is not inlined, which keeps its spills off the healthy path.
    """
    width = field(view, layout.WIDTH_SHIFT)
    log_width = width >> 1  # of a packed operand, which is at most 4 bytes wide
    columns = columns_of(view)
    gap = view[layout.STRIDES] - columns
    packed = has(view, layout.PACKED)
    best = integer(0)
    at = start
    while at < stop:
        index, offset, count = at, at, stop - at
        if has(view, layout.MAPPED):
            size = view[layout.SIZES + 2]
            vector = at // size
            index = at + (slot_of(view, vector) - vector) * size
            offset, count = index, tl.minimum(count, (vector + 1) * size - at)
        elif packed & (gap != 0):
            row = at // columns
            offset += row * gap
            count = tl.minimum(count, (row + 1) * columns - at)
        address = view[layout.ADDRESS] + offset * width
        unaligned = -address & 15
        vectors = (count * width) >> 4
        if index < 0:
            best = tl.maximum(best, 1)  # the key of zero
        elif packed & (unaligned == 0) & (vectors > 0):
            best = tl.maximum(best, vector_peak(view, address, vectors))
            count = (vectors << 4) >> log_width
        else:
            count = tl.minimum(count, GATHERED)
            if packed & (unaligned >= width):
                count = tl.minimum(count, unaligned >> log_width)
            best = tl.maximum(best, _gathered_peak(view, index, count))
        at += count
    return best


@triton.jit
def vector_peak(view: View, address: tl.tensor, vectors: tl.tensor) -> tl.tensor:
    """Whole aligned 16-byte vectors, loaded as 32-bit words whatever the format."""
    bits = field(view, layout.WIDTH_SHIFT).to(tl.uint32) * 8
    best = tl.zeros((_LOAD_WORDS,), tl.uint32)
    if has(view, layout.UNSIGNED | layout.NEGATIVE_ZERO_IS_NAN | layout.ALLOW_MASK):
        # Beyond the end, the words must not pass for candidates.
        minus_inf = (1 << (bits - 1)) | view[layout.LIMIT].to(tl.uint32)
        repeats = tl.where(bits == 8, 0x01010101, tl.where(bits == 16, 0x00010001, 1))
        filler = tl.where(has(view, layout.ALLOW_MASK), minus_inf * repeats, 0).to(tl.uint32)
        while vectors > 0:
            words = tl.load(tile(address), mask=in_tile(vectors), other=filler)
            shift = bits * 0
            while shift < 32:
                keys = _keys(view, (words << shift) >> (32 - bits))
                best = tl.maximum(best, tl.max(keys, 0))
                shift += bits
            address += TILE_BYTES
            vectors -= TILE_BYTES // 16
        top = tl.max(best)
    else:
        # Shift an element's sign out, and its magnitude leads the word. What trails it can only
        # break ties, so it need not be masked off.
        while vectors > 0:
            words = tl.load(tile(address), mask=in_tile(vectors), other=0)
            leading = tl.maximum(words << 1, words << ((bits + 1) & 31))
            best = tl.maximum(best, tl.max(leading, 0))
            if bits == 8:
                best = tl.maximum(best, tl.max(tl.maximum(words << 17, words << 25), 0))
            address += TILE_BYTES
            vectors -= TILE_BYTES // 16
        top = (tl.max(best) >> (33 - bits)) + 1
    return top.to(tl.int64)


@triton.jit
def tile(address: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16) + _tile_lanes()


@triton.jit
def in_tile(vectors: tl.tensor) -> tl.tensor:
    return _tile_lanes() < tl.minimum(vectors, TILE_BYTES // 16).to(tl.int32) * 4


@triton.jit
def _tile_lanes() -> tl.tensor:
    """A column belongs to one thread, so a maximum over axis 0 needs no other thread."""
    return tl.arange(0, _LOADS)[:, None] * _LOAD_WORDS + tl.arange(0, _LOAD_WORDS)[None, :]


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
def _gathered_peak(view: View, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A few elements at any strides and alignment."""
    lanes = tl.arange(0, GATHERED)
    inside = lanes < count
    index = start + lanes
    offset = tl.zeros((GATHERED,), tl.int64)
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
