"""Copies a bad call's operands, in plain PyTorch. It mirrors kernels/capture.py and pages.py."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.launch import Launch
from nanprobe.device.operands import field
from nanprobe.numerics.formats import as_integers, non_finite
from nanprobe.numerics.strides import span, span_bytes


class _Focus(NamedTuple):
    request: int
    queries: tuple[int, int]
    keys: tuple[int, int]
    row: int
    head: int
    heads: int


class _Extent(NamedTuple):
    start: int
    stop: int
    head: int
    data: torch.Tensor  # a view of the memory to keep, in the order in which it is stored


def capture(
    book: NDArray[np.int64],
    arena: torch.Tensor,
    launch: Launch,
    call: Sequence[int],
    which: int,
    row: int,
    live: int,
    scope: int,
) -> None:
    header, space = arena.numpy(), arena.view(torch.uint8)
    header[: layout.OUTCOME] = launch.call_words(call, arena.nbytes) + launch.operand_words()
    keeps = [field(code, layout.KEEP_SHIFT) for code in launch.codes]
    by_keep = dict(zip(keeps, launch.tensors, strict=True))
    focus = _focus(by_keep, launch, which, row)
    pages = _Pages(by_keep, call[layout.PAGE_SIZE])
    if scope == layout.BAD_REQUESTS and pages.present and layout.QUERY_STARTS in by_keep:
        pages.spared = _healthy_requests(
            launch, by_keep[layout.QUERY_STARTS], len(by_keep[layout.TABLE])
        )
    dense = [position for position, keep in enumerate(keeps) if keep != layout.PAGES]

    def extents(scope: int) -> dict[int, _Extent]:
        return {at: _extent(launch.tensors[at], launch.codes[at], focus, scope) for at in dense}

    def dense_bytes(scope: int) -> int:
        return sum(_aligned(extent.data.nbytes) for extent in extents(scope).values())

    room = arena.nbytes - layout.HEADER_BYTES
    if scope == layout.ONE_REQUEST or dense_bytes(scope) + pages.bytes_for(-1) > room:
        scope, pages.spared = layout.ONE_REQUEST, set()
        if dense_bytes(scope) + min(pages.bytes_for(focus.request), room // 2) > room:
            scope = layout.ONE_HEAD

    kept = header[layout.KEPT :][: len(keeps) * layout.KEPT_WORDS].reshape(-1, layout.KEPT_WORDS)
    kept[:] = 0
    used = layout.HEADER_BYTES
    for position, (start, stop, head, data) in reversed(extents(scope).items()):
        fits = used + data.nbytes <= arena.nbytes
        kept[position] = used * fits, start, stop, head
        if fits:
            _store(space, used, data)
            used += _aligned(data.nbytes)

    request = -1 if scope < layout.ONE_REQUEST else focus.request
    if pages.present:
        mapped = int(book[layout.MAPPED_BLOCKS]) * call[layout.PAGES_PER_BLOCK]
        pages_at, used = pages.copy(arena, request, used, mapped)
        kept[keeps.index(layout.PAGES), layout.KEPT_AT] = pages_at
    header[layout.OUT_USED], header[layout.OUT_LIVE] = used, live
    header[layout.OUT_SCOPE], header[layout.OUT_REQUEST] = scope, request
    header[layout.OUT_STEP] = book[layout.STEP]
    header[layout.OUT_GENERATION] = book[layout.ARMED]


def _focus(by_keep: dict[int, torch.Tensor], launch: Launch, which: int, row: int) -> _Focus:
    window = row // layout.WINDOW_ROWS * layout.WINDOW_ROWS
    request, queries, keys = -1, (window, window + layout.WINDOW_ROWS), (0, 0)
    starts = by_keep[layout.QUERY_STARTS].tolist() if layout.QUERY_STARTS in by_keep else []
    for index, (low, high) in enumerate(itertools.pairwise(starts)):
        if low <= row < high:
            request, queries = index, (low, high)
            break
    if request >= 0 and layout.KEY_STARTS in by_keep:
        low, high, *_ = *by_keep[layout.KEY_STARTS][request : request + 2].tolist(), 0, 0
        keys = low, high
    bad, code = launch.tensors[which], launch.codes[which]
    heads = bad.shape[1] if field(code, layout.KEEP_SHIFT) == layout.HEADS and bad.dim() > 1 else 1
    damage = non_finite(bad[row], allow_mask=field(code, layout.RULE_SHIFT) != layout.FINITE)
    head = int(damage.reshape(heads, -1).any(1).int().argmax()) if damage.any() else heads - 1
    return _Focus(request, queries, keys, row, head, heads)


def _healthy_requests(launch: Launch, starts: torch.Tensor, count: int) -> set[int]:
    bounds = [max(each, 0) for each in starts.tolist()] + [0] * (count + 1)
    healthy = set(range(count))
    for tensor, code in zip(launch.tensors[: launch.scans], launch.codes, strict=False):
        if (rule := field(code, layout.RULE_SHIFT)) != layout.HAZARD:
            damage = non_finite(tensor, allow_mask=rule != layout.FINITE)
            is_bad = damage.reshape(len(tensor), -1).any(1).tolist()
            healthy = {at for at in healthy if not any(is_bad[bounds[at] : bounds[at + 1]])}
    return healthy


def _extent(tensor: torch.Tensor, code: int, focus: _Focus, scope: int) -> _Extent:
    keep = field(code, layout.KEEP_SHIFT)
    if field(code, layout.RULE_SHIFT) == layout.HAZARD:
        tensor = tensor[:0]
    start, stop = focus.keys if keep == layout.KEYS else focus.queries
    if keep != layout.KEYS and scope == layout.ONE_HEAD and focus.request < 0:
        start, stop = focus.row, focus.row + 1
    if scope < layout.ONE_REQUEST or keep <= layout.WHOLE:
        start, stop = 0, len(tensor)
    start = min(max(start, 0), len(tensor))
    stop = min(max(stop, start), len(tensor))
    rows = tensor[start:stop]
    if scope != layout.ONE_HEAD or keep < layout.HEADS:
        return _Extent(start, stop, -1, span_bytes(rows))
    rows = rows[:, None] if rows.dim() == 1 else rows
    head = focus.head * rows.shape[1] // focus.heads
    return _Extent(start, stop, head, _runs(rows[:, head]) if rows.numel() else span_bytes(rows))


class _Pages:
    def __init__(self, by_keep: dict[int, torch.Tensor], page_size: int) -> None:
        self.present = page_size > 0 and {layout.PAGES, layout.TABLE, layout.LENGTHS} <= {*by_keep}
        self.spared: set[int] = set()  # requests of which only the newest page is kept
        if self.present:
            self._cache, self._page_size = by_keep[layout.PAGES], page_size
            self._table, self._lengths = by_keep[layout.TABLE], by_keep[layout.LENGTHS]
            is_one_list = self._table.stride(0) == 0 and layout.KEY_STARTS in by_keep
            firsts = by_keep[layout.KEY_STARTS].clamp(min=0).tolist() if is_one_list else []
            self._firsts = firsts + [0] * len(self._table)
            shape, strides = self._cache.shape, self._cache.stride()
            self._page_bytes = shape[1] * span(shape[2:], strides[2:]) * self._cache.itemsize

    def bytes_for(self, request: int) -> int:
        if not self.present:
            return 0
        return sum(map(len, self._blocks(request))) * (self._page_bytes + 8) + 16

    def copy(self, arena: torch.Tensor, request: int, used: int, mapped: int) -> tuple[int, int]:
        """Copy the pages into the arena, and return where they start and end."""
        lists = self._blocks(request)
        valid = range(min(len(self._cache), mapped))
        wanted = list(itertools.chain(*lists))
        room = min(max((arena.nbytes - used - 16) // (self._page_bytes + 8), 0), len(wanted))
        chosen = [block for block in wanted if block in valid]
        bad_ids = len(wanted) - len(chosen)
        if room < len(wanted):
            chosen[:0] = [
                block
                for blocks in lists
                for age, block in enumerate(blocks)
                if block in valid and (age == 0 or non_finite(self._cache[block]).any())
            ]
        chosen = chosen[:room]
        pages_at = used + _aligned(room * 8)
        header = arena.numpy()
        header[used // 8 :][: len(chosen)] = chosen
        for index, block in enumerate(chosen):
            at = pages_at + index * self._page_bytes
            _store(arena.view(torch.uint8), at, _runs(self._cache[block]))
        header[layout.OUT_IDS_AT], header[layout.OUT_PAGES] = used, len(chosen)
        header[layout.OUT_PAGES_WANTED], header[layout.OUT_BAD_IDS] = len(wanted), bad_ids
        return pages_at, pages_at + len(chosen) * self._page_bytes

    def _blocks(self, request: int) -> list[list[int]]:
        """List the null block, and then each request's blocks from last to first."""
        rows = slice(None) if request < 0 else slice(request, request + 1)
        own = zip(self._table[rows], self._firsts[rows], self._lengths[rows].tolist(), strict=False)
        pages = (row[at:][: -(-max(length, 0) // self._page_size)] for row, at, length in own)
        lists = (each.tolist()[::-1] for each in pages)
        return [[0], *(each[:1] if at in self.spared else each for at, each in enumerate(lists))]


def _runs(tensor: torch.Tensor) -> torch.Tensor:
    """View the tensor as one run of memory for each index of axis 0, gaps included."""
    run = span(tensor.shape[1:], tensor.stride()[1:])
    return as_integers(tensor).as_strided((len(tensor), run), (tensor.stride(0), 1))


def _store(space: torch.Tensor, at: int, data: torch.Tensor) -> None:
    space[at : at + data.nbytes].view(data.dtype).view(data.shape).copy_(data)


def _aligned(size: int) -> int:
    return size + 15 & -16
