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
    index_at,
    integer,
    span_from,
    stored_view,
    stride_bytes,
)


@triton.jit
def pages_bytes(arena: tl.tensor, request: tl.tensor) -> tl.tensor:
    size = integer(0)
    if _is_paged(arena):
        size = _pages_wanted(arena, request) * (_page_bytes(_view_of(arena, layout.PAGES)) + 8) + 16
    return size


@triton.jit
def copy_pages(
    ledger: tl.tensor, arena: tl.tensor, request: tl.tensor, used: tl.tensor
) -> tl.tensor:
    """Store block ids, then their pages, from byte `used` on. Returns the new end."""
    if _is_paged(arena):
        cache, table = _view_of(arena, layout.PAGES), _view_of(arena, layout.TABLE)
        page_bytes, columns = _page_bytes(cache), columns_of(cache)
        # Without the first minimum, the product would overflow for a cache with no limit.
        mapped = tl.minimum(cache[layout.SIZES], tl.load(ledger + layout.MAPPED_BLOCKS))
        blocks = tl.minimum(cache[layout.SIZES], mapped * tl.load(arena + layout.PAGES_PER_BLOCK))
        wanted = _pages_wanted(arena, request)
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
                pages = tl.where(is_null, 1, _pages_of(arena, index))
                column = pages
                while column > 0:
                    column -= 1
                    block = tl.where(is_null, 0, index_at(table, index, column))
                    is_valid = (block >= 0) & (block < blocks)
                    bad_ids += tl.where(is_valid, 0, sweep)
                    take = is_valid & (count < room)
                    if take & (sweep == 0) & (column < pages - 1):
                        top = peak(cache, block * columns, (block + 1) * columns)
                        take = (cache[layout.LIMIT] > 0) & (top > cache[layout.LIMIT])
                    if take:
                        _copy_page(arena.to(tl.int64) + pages_at + count * page_bytes, cache, block)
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
def _copy_page(target: tl.tensor, cache: View, block: tl.tensor) -> None:
    source = cache[layout.ADDRESS] + block * stride_bytes(cache, 0)
    copy_rows(target, source, cache[layout.SIZES + 1], stride_bytes(cache, 1), span_from(cache, 2))


@triton.jit
def _requests(arena: tl.tensor, request: tl.tensor) -> tl.tuple:
    rows = _view_of(arena, layout.TABLE)[layout.SIZES]
    return tl.maximum(request, 0), tl.where(request < 0, rows, tl.minimum(request + 1, rows))


@triton.jit
def _pages_of(arena: tl.tensor, index: tl.tensor) -> tl.tensor:
    page_size = tl.load(arena + layout.PAGE_SIZE)
    longest = _view_of(arena, layout.TABLE)[layout.SIZES + 1] * page_size
    length = index_at(_view_of(arena, layout.LENGTHS), index, integer(0))
    return tl.cdiv(clamp(length, 0, longest), page_size)


@triton.jit
def _pages_wanted(arena: tl.tensor, request: tl.tensor) -> tl.tensor:
    index, stop = _requests(arena, request)
    wanted = integer(1)  # the null block
    while index < stop:
        wanted += _pages_of(arena, index)
        index += 1
    return wanted
