"""The probe in plain PyTorch. It leaves the same ledger and arena as the Triton kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.cpu.capture import capture
from nanprobe.device.launch import Launch
from nanprobe.device.operands import field
from nanprobe.numerics.formats import DTYPES, FLOATS, magnitudes

# Masking the sign makes a temporary. In pieces this size it never leaves the CPU's cache.
_PIECE = 1 << 18


def begin(ledger: torch.Tensor, words: Sequence[int]) -> None:
    book = ledger.numpy()
    book[layout.STEP], book[layout.ARMED], book[layout.MAPPED_SLOTS] = words[:3]
    book[layout.TICKET] = words[3]
    book[layout.LIVE : layout.LIVE + layout.SPACES] = words[4:]
    book[layout.LAUNCHES : book[layout.FLAGS_AT]] = 0


def probe(ledger: torch.Tensor, arena: torch.Tensor, launch: Launch, call: Sequence[int]) -> None:
    book = ledger.numpy()
    site = layout.SITES + call[layout.SITE] * layout.SITE_WORDS
    book[layout.LAUNCHES] += 1
    book[site + layout.SITE_ORDER] = book[site + layout.SITE_ORDER] or book[layout.LAUNCHES]
    if (in_space := int(book[layout.LIVE + call[layout.SPACE]])) == layout.PAUSED:
        return
    live = in_space - call[layout.ROW_BASE]
    for which in range(launch.scans):
        whole, code = launch.tensors[which], launch.codes[which]
        rule = field(code, layout.RULE_SHIFT)
        if rule == layout.HAZARD:
            if _peak(whole, allow_mask=False) >= FLOATS[whole.dtype].limit:
                book[site + layout.SITE_HAZARD] = 1
            continue
        if live <= 0:
            continue
        tensor = whole[:live] if live < whole.shape[0] else whole
        top = _peak(tensor, allow_mask=rule != layout.FINITE) + 1
        if which == 0:
            word = DTYPES.index(tensor.dtype) << 32 | top
            book[site + layout.SITE_PEAK] = max(word, book[site + layout.SITE_PEAK])
        if top <= FLOATS[tensor.dtype].limit and rule != layout.CANDIDATES:
            continue
        for row, flags in _bad_rows(tensor, code):
            opened = _mark(book, call, row, flags, whole.shape[0])
            if opened == 1 and _take_arena(book, call[layout.SITE]):
                capture(book, arena, launch, call, which, row, live, layout.ALL)
    if book[layout.TICKET] > book[layout.SPENT]:
        _redeem(book, arena, launch, call, live)


def _peak(tensor: torch.Tensor, *, allow_mask: bool) -> int:
    if tensor.numel() <= _PIECE:
        return int(magnitudes(tensor, allow_mask=allow_mask).max())
    if tensor.shape[0] == 1:
        return _peak(tensor[0], allow_mask=allow_mask)
    pieces = tensor.split(max(1, _PIECE // tensor[0].numel()))
    return max(_peak(piece, allow_mask=allow_mask) for piece in pieces)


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
