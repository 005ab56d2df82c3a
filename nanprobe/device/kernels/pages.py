"""Copies the KV pages that a block table refers to. `request` is -1 for all requests."""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.copy import aligned, copy_rows
from nanprobe.device.kernels.scan import peak
from nanprobe.device.kernels.words import (
    View,
    clamp,
    columns_of,
    field,
    index_at,
    integer,
    span_from,
    stored_view,
    stride_bytes,
)


@triton.jit(noinline=True)
def pages_wanted(arena: tl.tensor, request: tl.tensor, scope: tl.tensor) -> tl.tensor:
    wanted = integer(0)
    if _is_paged(arena):
        index, stop = _requests(arena, request)
        wanted += 1  # the null block
        while index < stop:
            oldest, pages = _columns_of(arena, index, scope)
            wanted += pages - oldest
            index += 1
    return wanted


@triton.jit
def pages_bytes(arena: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    size = integer(0)
    if _is_paged(arena):
        size = wanted * (_page_bytes(_view_of(arena, layout.PAGES)) + 8) + 16
    return size


@triton.jit
def plan_pages(
    ledger: tl.tensor,
    arena: tl.tensor,
    request: tl.tensor,
    scope: tl.tensor,
    wanted: tl.tensor,
    used: tl.tensor,
) -> tl.tensor:
    """Store block ids from byte `used` on, and leave room for their pages. Returns the new end."""
    if _is_paged(arena):
        cache, table = _view_of(arena, layout.PAGES), _view_of(arena, layout.TABLE)
        page_bytes, columns = _page_bytes(cache), columns_of(cache)
        # Without the first minimum, the product would overflow for a cache with no limit.
        mapped = tl.minimum(cache[layout.SIZES], tl.load(ledger + layout.MAPPED_BLOCKS))
        blocks = tl.minimum(cache[layout.SIZES], mapped * tl.load(arena + layout.PAGES_PER_BLOCK))
        room = clamp((tl.load(arena + layout.BUDGET) - used - 16) // (page_bytes + 8), 0, wanted)
        ids, pages_at = arena + (used >> 3), used + aligned(room * 8)
        count, bad_ids = integer(0), integer(0)
        # When not all fit, a first sweep keeps those that can explain a fault: the null block,
        # each request's last page, and any page with a non-finite value.
        sweep = (room == wanted).to(tl.int64)
        while sweep < 2:
            first, stop = _requests(arena, request)
            index = first - 1  # the extra first round stands for the null block
            while index < stop:
                is_null = index < first
                oldest, pages = integer(0), integer(1)
                if index >= first:
                    oldest, pages = _columns_of(arena, index, scope)
                column = pages
                while column > oldest:
                    column -= 1
                    block = tl.where(is_null, 0, index_at(table, index, column))
                    is_valid = (block >= 0) & (block < blocks)
                    bad_ids += tl.where(is_valid, 0, sweep)
                    take = is_valid & (count < room)
                    if take & (sweep == 0) & (column < pages - 1):
                        top = peak(cache, block * columns, (block + 1) * columns)
                        take = (cache[layout.LIMIT] > 0) & (top > cache[layout.LIMIT])
                    if take:
                        tl.store(ids + count, block)
                        count += 1
                index += 1
            sweep += 1
        position = tl.load(arena + layout.INDEX_OF + layout.PAGES) - 1
        tl.store(arena + layout.KEPT + position * layout.KEPT_WORDS + layout.KEPT_AT, pages_at)
        tl.store(arena + layout.OUT_IDS_AT, used)
        tl.store(arena + layout.OUT_PAGES, count)
        tl.store(arena + layout.OUT_PAGES_WANTED, wanted)
        tl.store(arena + layout.OUT_BAD_IDS, bad_ids)
        used = pages_at + count * page_bytes
    return used


@triton.jit
def copy_pages(
    arena: tl.tensor, target: tl.tensor, cache: View, part: tl.tensor, parts: tl.tensor
) -> None:
    """Copy one program's part of the pages that `plan_pages` listed."""
    ids, count = (
        arena + (tl.load(arena + layout.OUT_IDS_AT) >> 3),
        tl.load(arena + layout.OUT_PAGES),
    )
    rows, stride, run = cache[layout.SIZES + 1], stride_bytes(cache, 1), span_from(cache, 2)
    while part < count:
        source = cache[layout.ADDRESS] + tl.load(ids + part) * stride_bytes(cache, 0)
        copy_rows(target + part * rows * run, source, rows, stride, run)
        part += parts


@triton.jit
def _is_paged(arena: tl.tensor) -> tl.tensor:
    places = arena + layout.INDEX_OF
    has_index = (tl.load(places + layout.TABLE) > 0) & (tl.load(places + layout.LENGTHS) > 0)
    has_pages = (tl.load(places + layout.PAGES) > 0) & (tl.load(arena + layout.PAGE_SIZE) > 0)
    return has_index & has_pages


@triton.jit
def _view_of(arena: tl.tensor, keep: tl.constexpr) -> View:
    return stored_view(arena, tl.load(arena + layout.INDEX_OF + keep) - 1)


@triton.jit
def _page_bytes(cache: View) -> tl.tensor:
    return cache[layout.SIZES + 1] * span_from(cache, 2)


@triton.jit
def _requests(arena: tl.tensor, request: tl.tensor) -> tl.tuple:
    rows = _view_of(arena, layout.TABLE)[layout.SIZES]
    return tl.maximum(request, 0), tl.where(request < 0, rows, tl.minimum(request + 1, rows))


@triton.jit(noinline=True)
def _columns_of(arena: tl.tensor, index: tl.tensor, scope: tl.tensor) -> tl.tuple:
    """Where the pages to keep start and stop in one request's row of the table.

    A healthy request's newest page is kept, since only its unused slots can hold a bad value.
    """
    page_size = tl.load(arena + layout.PAGE_SIZE)
    table, first = _view_of(arena, layout.TABLE), integer(0)
    if (table[layout.STRIDES] == 0) & (tl.load(arena + layout.INDEX_OF + layout.KEY_STARTS) > 0):
        first = index_at(_view_of(arena, layout.KEY_STARTS), index, first)
        first = clamp(first, 0, table[layout.SIZES + 1])
    longest = (table[layout.SIZES + 1] - first) * page_size
    length = index_at(_view_of(arena, layout.LENGTHS), index, integer(0))
    oldest, pages = integer(0), tl.cdiv(clamp(length, 0, longest), page_size)
    has_starts = tl.load(arena + layout.INDEX_OF + layout.QUERY_STARTS) > 0
    if (scope == layout.BAD_REQUESTS) & has_starts & (pages > 1):
        oldest = tl.where(_is_bad(arena, index), 0, pages - 1)
    return first + oldest, first + pages


@triton.jit
def _is_bad(arena: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Whether a scanned operand is bad in a request's rows. Their marks may not be made yet."""
    starts, zero = _view_of(arena, layout.QUERY_STARTS), integer(0)
    low, high = index_at(starts, index, zero), index_at(starts, index + 1, zero)
    position, count, is_bad = zero, tl.load(arena + layout.COUNT), zero != 0
    while (position < tl.minimum(count, layout.MAX_SCANS)) & ~is_bad:
        view = stored_view(arena, position)
        rule, rows = field(view, layout.RULE_SHIFT), view[layout.SIZES]
        if (rule != layout.UNSCANNED) & (rule != layout.HAZARD):
            start, stop = clamp(low, 0, rows), clamp(high, 0, rows)
            top = peak(view, start * columns_of(view), stop * columns_of(view))
            is_bad = top > view[layout.LIMIT]
        position += 1
    return is_bad
