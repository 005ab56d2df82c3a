"""The cold path: one program copies the operands into the arena.

It needs no grid barrier, because the operands do not change while the probe runs. It trusts no
index: whatever it reads from an operand is clamped before it is used.
"""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.copy import aligned, copy_mapped, copy_rows
from nanprobe.device.kernels.pages import copy_pages, pages_bytes
from nanprobe.device.kernels.scan import peak
from nanprobe.device.kernels.words import (
    View,
    clamp,
    columns_of,
    field,
    has,
    index_at,
    integer,
    span_from,
    stored_view,
    stride_bytes,
    untag,
)

_HEADER_LANES = tl.constexpr(triton.next_power_of_2(layout.OUTCOME))


@triton.jit
def capture(
    ledger: tl.tensor,
    arena: tl.tensor,
    call: tl.tuple,
    operands: tl.tuple,
    which: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    scope: tl.tensor,
) -> None:
    """`scope` is the widest that is wanted. It narrows until the operands fit."""
    for index in tl.static_range(tl.constexpr(layout.CALL_WORDS)):
        tl.store(arena + index, call[index])
    for index in tl.static_range(tl.constexpr(layout.MAX_OPERANDS * layout.OPERAND_WORDS)):
        tl.store(arena + layout.OPERANDS_AT + index, operands[index])
    tl.debug_barrier()  # one thread stored those words, and all of them read from here on
    _copy_operands(ledger, arena, which, row, live, scope)


@triton.jit(noinline=True)
def _copy_operands(
    ledger: tl.tensor,
    arena: tl.tensor,
    which: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    scope: tl.tensor,
) -> None:
    words = tl.arange(0, _HEADER_LANES)
    tagged = tl.load(arena + words, mask=words < layout.OUTCOME)
    tl.debug_barrier()
    tl.store(arena + words, untag(tagged), mask=words < layout.OUTCOME)
    tl.debug_barrier()

    budget = tl.load(arena + layout.BUDGET)
    focus = _focus(arena, stored_view(arena, which), row)
    room = budget - layout.HEADER_BYTES
    everything = _dense_bytes(arena, focus, scope) + pages_bytes(arena, integer(-1))
    if (scope != layout.ALL) | (everything > room):
        scope = integer(layout.ONE_REQUEST)
        # Dropping heads saves no pages, so it is not worth it for their sake.
        pages = tl.minimum(pages_bytes(arena, focus[0]), room // 2)
        if _dense_bytes(arena, focus, scope) + pages > room:
            scope = integer(layout.ONE_HEAD)

    used = integer(layout.HEADER_BYTES)
    position = tl.load(arena + layout.COUNT)
    while position > 0:  # backwards: the small index tensors come last and matter most
        position -= 1
        view = stored_view(arena, position)
        start, stop, head, runs, run = _extent(view, focus, scope)
        fits = (field(view, layout.KEEP_SHIFT) != layout.PAGES) & (used + runs * run <= budget)
        kept = arena + layout.KEPT + position * layout.KEPT_WORDS
        tl.store(kept + layout.KEPT_AT, tl.where(fits, used, 0))
        tl.store(kept + layout.KEPT_START, start)
        tl.store(kept + layout.KEPT_STOP, stop)
        tl.store(kept + layout.KEPT_HEAD, head)
        if fits & has(view, layout.MAPPED):
            copy_mapped(arena.to(tl.int64) + used, view, start, stop)
            used += aligned(runs * run)
        elif fits:
            source = view[layout.ADDRESS] + start * stride_bytes(view, 0)
            source += tl.maximum(head, 0) * stride_bytes(view, 1)
            copy_rows(arena.to(tl.int64) + used, source, runs, stride_bytes(view, 0), run)
            used += aligned(runs * run)

    request = tl.where(scope == layout.ALL, -1, focus[0])
    tl.store(arena + layout.OUT_USED, copy_pages(ledger, arena, request, used))
    tl.store(arena + layout.OUT_LIVE, live)
    tl.store(arena + layout.OUT_SCOPE, scope)
    tl.store(arena + layout.OUT_REQUEST, request)
    tl.store(arena + layout.OUT_STEP, tl.load(ledger + layout.STEP))
    tl.store(arena + layout.OUT_GENERATION, tl.load(ledger + layout.ARMED))


@triton.jit
def _focus(arena: tl.tensor, bad: View, row: tl.tensor) -> tl.tuple:
    """The bad request (or -1), its query rows and key rows, the bad row, its head, the heads."""
    request, zero = integer(-1), integer(0)
    start = row // layout.WINDOW_ROWS * layout.WINDOW_ROWS
    stop = start + layout.WINDOW_ROWS
    position = tl.load(arena + layout.INDEX_OF + layout.QUERY_STARTS)
    if position > 0:
        starts = stored_view(arena, position - 1)
        index = zero
        while (request < 0) & (index + 1 < starts[layout.SIZES]):
            low, high = index_at(starts, index, zero), index_at(starts, index + 1, zero)
            if (low <= row) & (row < high):
                request, start, stop = index, low, high
            index += 1
    key_start, key_stop = zero, zero
    position = tl.load(arena + layout.INDEX_OF + layout.KEY_STARTS)
    if (position > 0) & (request >= 0):
        starts = stored_view(arena, position - 1)
        key_start, key_stop = index_at(starts, request, zero), index_at(starts, request + 1, zero)

    heads = tl.where(field(bad, layout.KEEP_SHIFT) == layout.HEADS, bad[layout.SIZES + 1], 1)
    cell = columns_of(bad) // heads
    head, beyond = zero, heads
    while beyond - head > 1:  # bisect for the first bad head, or else the last
        middle = (head + beyond) // 2
        at = row * columns_of(bad)
        if peak(bad, at + head * cell, at + middle * cell) > bad[layout.LIMIT]:
            beyond = middle
        else:
            head = middle
    return request, start, stop, key_start, key_stop, row, head, heads


@triton.jit
def _extent(view: View, focus: tl.tuple, scope: tl.tensor) -> tl.tuple:
    """The rows and the head (or -1) to keep, and as how many runs of how many bytes."""
    request, start, stop, key_start, key_stop, row, head, heads = focus
    keep = field(view, layout.KEEP_SHIFT)
    rows = view[layout.SIZES]
    if keep == layout.KEYS:
        start, stop = key_start, key_stop
    elif (scope == layout.ONE_HEAD) & (request < 0):
        start, stop = row, row + 1
    if (scope == layout.ALL) | (keep <= layout.WHOLE):
        start, stop = integer(0), rows
    # A hazard is part of another operand, and its gaps may span half of the cache.
    rows = tl.where(field(view, layout.RULE_SHIFT) == layout.HAZARD, 0, rows)
    start = clamp(start, 0, rows)
    stop = clamp(stop, start, rows)
    if (scope == layout.ONE_HEAD) & (keep >= layout.HEADS):
        head = head * view[layout.SIZES + 1] // heads  # grouped queries share a key head
        runs, run = stop - start, span_from(view, 2)
    else:
        # The gaps are copied too: a kernel that ignores a stride reads them.
        head = integer(-1)
        runs = ((stop > start) & (columns_of(view) > 0)).to(tl.int64)
        run = (stop - start - 1) * stride_bytes(view, 0) + span_from(view, 1)
    return start, stop, head, runs, run


@triton.jit
def _dense_bytes(arena: tl.tensor, focus: tl.tuple, scope: tl.tensor) -> tl.tensor:
    total = integer(0)
    position = tl.load(arena + layout.COUNT)
    while position > 0:
        position -= 1
        view = stored_view(arena, position)
        extent = _extent(view, focus, scope)
        if field(view, layout.KEEP_SHIFT) != layout.PAGES:
            total += aligned(extent[3] * extent[4])
    return total
