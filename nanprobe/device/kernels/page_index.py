"""Gathers a step's KV pages. See `device/page_index.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl

from nanprobe.device.arguments import tagged
from nanprobe.device.kernels.launcher import Launcher
from nanprobe.device.kernels.words import await_predecessor, clamp, integer, untag

if TYPE_CHECKING:
    from nanprobe.device.page_index import PageIndex, Requests

_LANES = tl.constexpr(1024)
_PAGES_A_PROGRAM, _MOST_PARTS = 1 << 13, 32


def index_pages(index: PageIndex, requests: Requests) -> None:
    slots, count, queries = requests.slots, len(requests.rows), requests.query_lens
    # An address and a width for each. With no address, the width's place has the value itself.
    given = [requests.rows, requests.lengths, *([] if isinstance(queries, int) else [queries])]
    given = [each[:count].contiguous() for each in given]
    vectors = [word for each in given for word in (each.data_ptr(), each.itemsize)]
    vectors += [0, queries] if isinstance(queries, int) else []
    sizes = count, requests.extra, index.page_size, index.most_requests, len(index.pages)
    table = slots.data_ptr(), slots.stride(0), *slots.shape
    parts = min(-(-slots.shape[1] // (index.page_size * _PAGES_A_PROGRAM)), _MOST_PARTS)
    LAUNCHER((count + 1, parts, 1), index.words, tagged(table), tagged(vectors), tagged(sizes))


@triton.jit
def index_kernel(
    words: tl.tensor,
    table: tl.tuple,
    vectors: tl.tuple,
    sizes: tl.tuple,
    overlaps: tl.constexpr,
    fingerprint: tl.constexpr,
) -> None:
    """Axis 0 picks the request, and its last program fills the entries that follow them all."""
    await_predecessor(overlaps)
    count, extra, page_size = untag(sizes[0]), untag(sizes[1]), untag(sizes[2])
    most, capacity, width = untag(sizes[3]), untag(sizes[4]), untag(table[3])
    request, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _LANES)
    first_row, first_page, at = integer(0), integer(0), integer(0)
    while at < request:
        is_earlier = at + lanes < request
        lengths = clamp(_read(vectors[2], vectors[3], at + lanes, is_earlier) + extra, 0, width)
        first_page += tl.sum(tl.where(is_earlier, tl.cdiv(lengths, page_size), 0))
        first_row += tl.sum(_read(vectors[4], vectors[5], at + lanes, is_earlier))
        at += _LANES
    is_real = request < count
    length = clamp(_read(vectors[2], vectors[3], request, is_real) + extra, 0, width)
    length = tl.where(is_real, length, 0)
    if tl.program_id(1) == 0:
        at, stop = request, tl.where(is_real, request + 1, most + 1)
        while at < stop:
            own = at + lanes
            tl.store(words + own, length, mask=own < tl.minimum(stop, most))
            tl.store(words + most + own, first_row, mask=own < stop)
            tl.store(words + 2 * most + 1 + own, first_page, mask=own < stop)
            at += _LANES
    row = clamp(_read(vectors[0], vectors[1], request, is_real), 0, untag(table[2]) - 1)
    slots = untag(table[0]).to(tl.pointer_type(tl.int32)) + row * untag(table[1])
    pages = tl.minimum(tl.cdiv(length, page_size), capacity - first_page)
    at = tl.program_id(1).to(tl.int64) * _LANES
    while at < pages:
        own = at + lanes
        slot = tl.load(slots + own * page_size, mask=own < pages, other=0)
        page = tl.maximum(slot, 0) // page_size.to(tl.int32)
        tl.store(words + 3 * most + 2 + first_page + own, page, mask=own < pages)
        at += tl.num_programs(1) * _LANES


@triton.jit
def _read(address: tl.tensor, width: tl.tensor, at: tl.tensor, is_due: tl.tensor) -> tl.tensor:
    """Entries of a vector, or 0 where they are not due."""
    start, size = untag(address), untag(width)
    is_stored = is_due & (start != 0)
    place = start + at * size
    narrow = tl.load(place.to(tl.pointer_type(tl.int32)), mask=is_stored & (size == 4), other=0)
    wide = tl.load(place.to(tl.pointer_type(tl.int64)), mask=is_stored & (size == 8), other=0)
    return tl.where(is_due & (start == 0), size, narrow.to(tl.int64) + wide)


LAUNCHER = Launcher(index_kernel)
