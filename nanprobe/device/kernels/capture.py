"""The cold path: one program plans a copy of the operands, and one or many carry it out.

It trusts no index: whatever it reads from an operand is clamped before it is used.
"""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.copy import aligned, copy_mapped, copy_part
from nanprobe.device.kernels.pages import copy_pages, pages_bytes, pages_wanted, plan_pages
from nanprobe.device.kernels.scan import peak
from nanprobe.device.kernels.shares import live_rows, rows_in_space
from nanprobe.device.kernels.words import (
    HEAD_WORDS,
    View,
    clamp,
    columns_of,
    field,
    has,
    index_at,
    integer,
    loaded,
    span_from,
    stored_view,
    stride_bytes,
    untag,
)

_HEADER_LANES = tl.constexpr(triton.next_power_of_2(layout.OUTCOME))


@triton.jit(noinline=True)
def plan_copy(
    ledger: tl.tensor,
    arena: tl.tensor,
    launch: tl.tensor,
    which: tl.tensor,
    row: tl.tensor,
    scope: tl.tensor,
) -> None:
    """Write the arena's header from the tagged words at `launch`, centred on one operand's row.

    `scope` is the widest that is wanted. It narrows until the operands fit.
    """
    words = tl.arange(0, _HEADER_LANES)
    tagged = tl.load(launch + words, mask=words < layout.OUTCOME)
    tl.debug_barrier()
    tl.store(arena + words, untag(tagged), mask=words < layout.OUTCOME)
    tl.debug_barrier()

    budget = tl.load(arena + layout.BUDGET)
    focus = _focus(arena, stored_view(arena, which), row)
    room, request, wanted = budget - layout.HEADER_BYTES, integer(-1), integer(0)
    if scope < layout.ONE_REQUEST:
        wanted = pages_wanted(arena, request, scope)
        if _dense_bytes(arena, focus, scope) + pages_bytes(arena, wanted) > room:
            scope = integer(layout.ONE_REQUEST)
    if scope == layout.ONE_REQUEST:
        request = focus[0]
        wanted = pages_wanted(arena, request, scope)
        # Dropping heads saves no pages, so it is not worth it for their sake.
        pages = tl.minimum(pages_bytes(arena, wanted), room // 2)
        if _dense_bytes(arena, focus, scope) + pages > room:
            scope = integer(layout.ONE_HEAD)

    used = integer(layout.HEADER_BYTES)
    position = tl.load(arena + layout.COUNT)
    while position > 0:  # backwards: the small index tensors come last and matter most
        position -= 1
        view = stored_view(arena, position)
        start, stop, head = _extent(view, focus, scope)
        runs, run = _runs(view, start, stop, head)
        fits = (field(view, layout.KEEP_SHIFT) != layout.PAGES) & (used + runs * run <= budget)
        kept = arena + layout.KEPT + position * layout.KEPT_WORDS
        tl.store(kept + layout.KEPT_AT, tl.where(fits, used, 0))
        tl.store(kept + layout.KEPT_START, start)
        tl.store(kept + layout.KEPT_STOP, stop)
        tl.store(kept + layout.KEPT_HEAD, head)
        used += tl.where(fits, aligned(runs * run), 0)

    call = loaded(arena, HEAD_WORDS, False)
    tl.store(arena + layout.OUT_USED, plan_pages(ledger, arena, request, scope, wanted, used))
    tl.store(arena + layout.OUT_LIVE, live_rows(rows_in_space(ledger, call), call))
    tl.store(arena + layout.OUT_SCOPE, scope)
    tl.store(arena + layout.OUT_REQUEST, request)
    tl.store(arena + layout.OUT_STEP, tl.load(ledger + layout.STEP))
    tl.store(arena + layout.OUT_GENERATION, tl.load(ledger + layout.ARMED))


@triton.jit(noinline=True)
def copy_planned(arena: tl.tensor, part: tl.tensor, parts: tl.tensor) -> None:
    """Copy this program's part of what the arena's header lists."""
    position = tl.load(arena + layout.COUNT)
    while position > 0:
        position -= 1
        view = stored_view(arena, position)
        kept = arena + layout.KEPT + position * layout.KEPT_WORDS
        at, start, stop, head = loaded(kept, tl.constexpr(layout.KEPT_WORDS), False)
        target = arena.to(tl.int64) + at
        if (at != 0) & (field(view, layout.KEEP_SHIFT) == layout.PAGES):
            copy_pages(arena, target, view, part, parts)
        elif (at != 0) & has(view, layout.MAPPED):
            copy_mapped(target, view, start, stop, part, parts)
        elif at != 0:
            source = view[layout.ADDRESS] + start * stride_bytes(view, 0)
            source += tl.maximum(head, 0) * stride_bytes(view, 1)
            runs, run = _runs(view, start, stop, head)
            copy_part(target, source, runs, stride_bytes(view, 0), run, part, parts)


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
    """The rows and the head (or -1) to keep."""
    request, start, stop, key_start, key_stop, row, head, heads = focus
    keep = field(view, layout.KEEP_SHIFT)
    rows = view[layout.SIZES]
    if keep == layout.KEYS:
        start, stop = key_start, key_stop
    elif (scope == layout.ONE_HEAD) & (request < 0):
        start, stop = row, row + 1
    if (scope < layout.ONE_REQUEST) | (keep <= layout.WHOLE):
        start, stop = integer(0), rows
    # A hazard is part of another operand, and its gaps may span half of the cache.
    rows = tl.where(field(view, layout.RULE_SHIFT) == layout.HAZARD, 0, rows)
    start = clamp(start, 0, rows)
    stop = clamp(stop, start, rows)
    if (scope == layout.ONE_HEAD) & (keep >= layout.HEADS):
        head = head * view[layout.SIZES + 1] // heads  # grouped queries share a key head
    else:
        head = integer(-1)
    return start, stop, head


@triton.jit
def _runs(view: View, start: tl.tensor, stop: tl.tensor, head: tl.tensor) -> tl.tuple:
    """As how many runs of how many bytes an extent is kept."""
    if head >= 0:
        runs, run = stop - start, span_from(view, 2)
    else:  # The gaps are copied too: a kernel that ignores a stride reads them.
        runs = ((stop > start) & (columns_of(view) > 0)).to(tl.int64)
        run = (stop - start - 1) * stride_bytes(view, 0) + span_from(view, 1)
    return runs, run


@triton.jit
def _dense_bytes(arena: tl.tensor, focus: tl.tuple, scope: tl.tensor) -> tl.tensor:
    total = integer(0)
    position = tl.load(arena + layout.COUNT)
    while position > 0:
        position -= 1
        view = stored_view(arena, position)
        start, stop, head = _extent(view, focus, scope)
        runs, run = _runs(view, start, stop, head)
        if field(view, layout.KEEP_SHIFT) != layout.PAGES:
            total += aligned(runs * run)
    return total
