"""The probe in plain PyTorch. It leaves the same ledger and arena as the Triton kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.cpu.capture import capture
from nanprobe.device.cpu.page_index import index_pages
from nanprobe.device.cpu.scan import peak
from nanprobe.device.cpu.states import scan_states_after, scan_states_before
from nanprobe.device.cpu.table import read_table
from nanprobe.device.launch import Launch, arrange, choose_scans, split_map, with_rows
from nanprobe.device.operands import field
from nanprobe.numerics.formats import DTYPES, FLOATS, magnitudes

__all__ = ["begin", "index_pages", "probe", "scan_held", "scan_states_after", "scan_states_before"]

_DTYPE_WORDS = {dtype: index << 32 for index, dtype in enumerate(DTYPES)}


def begin(ledger: torch.Tensor, words: Sequence[int]) -> None:
    book = ledger.numpy()
    book[layout.STEP], book[layout.ARMED], book[layout.MAPPED_BLOCKS] = words[:3]
    book[layout.TICKET] = words[3]
    book[layout.LIVE : layout.LIVE + layout.SPACES] = words[4:]
    book[layout.LAUNCHES : book[layout.FLAGS_AT]] = 0


def probe(
    ledger: torch.Tensor,
    arena: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    codes: Sequence[int],
    call: Sequence[int],
) -> None:
    tensors, codes, places = split_map(tensors, codes)
    if places is not None:
        tensors = [_gathered(tensors[0], places), *tensors[1:]]
    scans, book = choose_scans(tensors, codes), ledger.numpy()
    words = book.data  # gives plain integers, several times as fast
    site = layout.SITES + call[layout.SITE] * layout.SITE_WORDS
    words[layout.LAUNCHES] += 1
    words[site + layout.SITE_ORDER] = words[site + layout.SITE_ORDER] or words[layout.LAUNCHES]
    if (in_space := words[layout.LIVE + call[layout.SPACE]]) == layout.PAUSED:
        return
    live = in_space - call[layout.ROW_BASE]
    for which, position in enumerate(scans):
        whole, code = with_rows(tensors[position]), codes[position]
        rule, dtype, rows = field(code, layout.RULE_SHIFT), whole.dtype, whole.shape[0]
        if rule == layout.HAZARD:
            if peak(whole, allow_mask=False) >= FLOATS[dtype].limit:
                words[site + layout.SITE_HAZARD] = 1
            continue
        if live <= 0:
            continue
        tensor = whole[:live] if live < rows else whole
        top = peak(tensor, allow_mask=rule != layout.FINITE) + 1
        if which == 0:
            word = _DTYPE_WORDS[dtype] | top
            words[site + layout.SITE_PEAK] = max(word, words[site + layout.SITE_PEAK])
        if top <= FLOATS[dtype].limit and rule != layout.CANDIDATES:
            continue
        for row, flags in _bad_rows(tensor, code):
            opened = _mark(book, call, row, flags, rows)
            if opened == 1 and _take_arena(book, call[layout.SITE]):
                launch = arrange(tensors, codes)
                capture(book, arena, launch, call, which, row, live, layout.BAD_REQUESTS)
    if words[layout.TICKET] > words[layout.SPENT]:
        _redeem(book, arena, arrange(tensors, codes), call, live)


def scan_held(
    ledger: torch.Tensor, arena: torch.Tensor, table: torch.Tensor, sizes: Sequence[int]
) -> None:
    for tensors, codes, call in read_table(table, sizes[0]):
        probe(ledger, arena, tensors, codes, call)


def _gathered(slots: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    rows, is_there = (
        slots.new_zeros(*places.shape, slots.shape[1]),
        (places >= 0) & (places < len(slots)),
    )
    rows[is_there] = slots[places[is_there]]
    return rows


def _bad_rows(tensor: torch.Tensor, code: int) -> list[tuple[int, int]]:
    rule, flag = field(code, layout.RULE_SHIFT), field(code, layout.FLAG_SHIFT)
    bits = magnitudes(tensor, allow_mask=rule != layout.FINITE)
    tops = bits.reshape(len(tensor), -1).amax(1).tolist()
    limit = FLOATS[tensor.dtype].limit
    return [
        (row, flag | layout.EMPTY_ROW * (top < 0))
        for row, top in enumerate(tops)
        if top >= limit or (top < 0 and rule == layout.CANDIDATES)
    ]


def _mark(book: NDArray[np.int64], call: Sequence[int], row: int, flags: int, rows: int) -> int:
    """Note one bad row, unless it was bad earlier. Returns the hit's number if this opened it."""
    site, space = call[layout.SITE], call[layout.SPACE]
    marks = book[book[layout.MARKS_AT + space] :].view(np.uint8)
    place = min(call[layout.ROW_BASE] + row, book[layout.MARKS_SIZE + space] - 1)
    hits, latest = divmod(int(book[layout.LAST_HIT]), 1 << 32)
    number = hits + (latest != site + 1)
    if marks[place] & layout.MARK_HIT not in (0, number) or marks[place] & layout.MARK_IGNORED:
        return 0
    if marks[place] & layout.MARK_POISONED and call[layout.EXPECTS_POISON]:
        marks[place] |= layout.MARK_IGNORED
        return 0
    if number > layout.MAX_HITS:
        return 0
    hit = book[layout.HITS + (number - 1) * layout.HIT_WORDS :]
    hit[layout.HIT_FLAGS] |= flags
    marks[place] |= number
    if number == hits:
        return 0
    book[layout.LAST_HIT] = number << 32 | site + 1
    hit[layout.HIT_SITE], hit[layout.HIT_ROWS] = site, rows
    return number


def _take_arena(book: NDArray[np.int64], site: int) -> bool:
    if _flags(book, site) & layout.MUTED or book[layout.TAKEN] >= book[layout.ARMED]:
        return False
    book[layout.TAKEN] = book[layout.SNAPSHOT] = book[layout.ARMED]
    return True


def _redeem(
    book: NDArray[np.int64], arena: torch.Tensor, launch: Launch, call: Sequence[int], live: int
) -> None:
    """Spend the ticket on a healthy call. The arena is borrowed, and stays free for a hit."""
    flags = _flags(book, call[layout.SITE])
    has_rows = (
        live > 0 and launch.scans and field(launch.codes[0], layout.RULE_SHIFT) != layout.HAZARD
    )
    is_free = book[layout.TAKEN] < book[layout.ARMED] and not book[layout.LAST_HIT]
    if flags & layout.WANTED and has_rows and is_free:
        book[layout.SPENT], book[layout.REDEEMED] = book[layout.TICKET], call[layout.SITE] + 1
        row = int(book[layout.STEP]) * layout.ROW_PICKER % min(live, len(launch.tensors[0]))
        scope = layout.ONE_REQUEST if flags & layout.ONE_REQUEST_WANTED else layout.ALL
        capture(book, arena, launch, call, 0, row, live, scope)


def _flags(book: NDArray[np.int64], site: int) -> int:
    return int(book[book[layout.FLAGS_AT] + site])
