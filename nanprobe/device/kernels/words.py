"""Reads a launch's words inside a kernel. A `view` is one operand's words, as a tuple.

Triton compiles a new variant whenever an integer argument changes width, becomes 1, or becomes
a multiple of 16, and inside a tuple it ignores `do_not_specialize`. So the host sends each word
doubled and tagged, which makes it a large odd int64. Tensors travel as addresses for the same
reason: neither their dtype nor their alignment then selects a variant.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from nanprobe.device import layout

View: TypeAlias = tl.tuple
Head: TypeAlias = tl.tuple  # a launch's first words, untagged: all that the ledger needs of it
HEAD_WORDS = tl.constexpr(layout.EXPECTS_POISON + 1)


@triton.jit
def untag(word: tl.tensor) -> tl.tensor:
    return (word ^ layout.TAG) >> 1


@triton.jit
def await_predecessor(overlaps: tl.constexpr) -> None:
    """With programmatic dependent launch, every program must call this before any access.

    The next kernel may then start too. Its own wait lasts until this one has ended.
    """
    if overlaps:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def integer(value: tl.constexpr) -> tl.tensor:
    """An int64 scalar. A variable that changes in a loop or a branch must keep its type."""
    return tl.full((), value, tl.int64)


@triton.jit
def select(words: tl.tuple, size: tl.constexpr, which: tl.tensor) -> tl.tuple:
    """One scan's `size` words. Arguments cannot be indexed at run time, but scans are few."""
    chosen: tl.tuple = ()
    for index in tl.static_range(size):
        word = words[index]
        for other in tl.static_range(1, tl.constexpr(layout.MAX_SCANS)):
            word = tl.where(which == other, words[other * size + index], word)
        chosen = chosen + (untag(word),)  # noqa: RUF005 - Triton has no unpacking
    return chosen


@triton.jit
def head_of(call: tl.tuple, zero: tl.tensor) -> Head:
    head: Head = ()
    for index in tl.static_range(HEAD_WORDS):
        head = head + (untag(call[index] + zero),)  # noqa: RUF005
    return head


@triton.jit
def scanned_view(operands: tl.tuple, which: tl.tensor) -> View:
    """A word that goes unused costs nothing, so take a view where it is needed, and not before."""
    return select(operands, tl.constexpr(layout.OPERAND_WORDS), which)


@triton.jit
def stored_view(arena: tl.tensor, position: tl.tensor) -> View:
    """Any operand's view, once the cold path has written the words to the arena."""
    words = arena + layout.OPERANDS_AT + position * layout.OPERAND_WORDS
    return loaded(words, tl.constexpr(layout.OPERAND_WORDS), False)


@triton.jit
def loaded(words: tl.tensor, size: tl.constexpr, is_tagged: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    for index in tl.static_range(size):
        word = tl.load(words + index)
        found = found + (untag(word) if is_tagged else word,)  # noqa: RUF005
    return found


@triton.jit
def field(view: View, shift: tl.constexpr) -> tl.tensor:
    return (view[layout.META] >> shift) & 15


@triton.jit
def has(view: View, bit: tl.constexpr) -> tl.tensor:
    return (view[layout.META] & bit) != 0


@triton.jit
def columns_of(view: View) -> tl.tensor:
    return view[layout.SIZES + 1] * view[layout.SIZES + 2] * view[layout.SIZES + 3]


@triton.jit
def span_from(view: View, axis: tl.constexpr) -> tl.tensor:
    """Bytes spanned by the axes from `axis` on."""
    last = integer(0)
    for index in tl.static_range(axis, tl.constexpr(layout.MAX_DIMS)):
        last += (view[layout.SIZES + index] - 1) * view[layout.STRIDES + index]
    return tl.where(columns_of(view) > 0, last + 1, 0) * field(view, layout.WIDTH_SHIFT)


@triton.jit
def stride_bytes(view: View, axis: tl.constexpr) -> tl.tensor:
    return view[layout.STRIDES + axis] * field(view, layout.WIDTH_SHIFT)


@triton.jit
def index_at(view: View, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """One entry of an int32 or int64 tensor, or 0 if it has no such entry."""
    inside = (row >= 0) & (row < view[layout.SIZES]) & (column < view[layout.SIZES + 1])
    address = view[layout.ADDRESS] + row * stride_bytes(view, 0) + column * stride_bytes(view, 1)
    width = field(view, layout.WIDTH_SHIFT)
    narrow = tl.load(address.to(tl.pointer_type(tl.int32)), mask=inside & (width == 4), other=0)
    wide = tl.load(address.to(tl.pointer_type(tl.int64)), mask=inside & (width == 8), other=0)
    return narrow.to(tl.int64) + wide


@triton.jit
def slot_of(view: View, vector: tl.tensor) -> tl.tensor:
    """Where one of a mapped operand's vectors lies, or -1 if the map names no slot that exists."""
    slot = tl.load(view[layout.MAP_ADDRESS].to(tl.pointer_type(tl.int32)) + vector).to(tl.int64)
    return tl.where((slot >= 0) & (slot < view[layout.MAP_SLOTS]), slot, -1)


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)
