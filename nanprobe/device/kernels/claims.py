"""The ledger's side of a hit, and who gets the arena.

A word that another program may be writing is only ever read by an atomic. Triton gives an
atomic's result to the whole program, whereas each warp does a scalar load for itself, and warps
that saw different values would part ways at a barrier.
"""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.scan import is_empty, peak
from nanprobe.device.kernels.shares import DONE, UNREAD, bounds, live_rows, note_peak, rows_in_space
from nanprobe.device.kernels.words import View, columns_of, field, integer, untag


@triton.jit(noinline=True)
def claim(
    ledger: tl.tensor,
    call: tl.tuple,
    view: View,
    first: View,
    share: tl.tensor,
    top: tl.tensor,
) -> tl.tuple:
    """All that is left once a run of vectors is scanned. `top` is its largest key, or a state.

    Returns what `capture` is to centre on: the tensor, the row (or -1), the live rows, the scope.
    """
    which, live = tl.program_id(1), live_rows(rows_in_space(ledger, call), call)
    row, scope = integer(-1), integer(layout.ALL)
    if top != DONE:
        start, stop = bounds(view, live, columns_of(view), share)
        if top == UNREAD:
            top = peak(view, start, stop)
        if note_peak(ledger, call, view, top):
            row = _mark_rows(ledger, call, view, start, stop, top)
    if row >= 0:
        row = tl.where(_take_arena(ledger, call), row, -1)
    if tl.load(ledger + layout.TICKET) != 0:
        picked, narrowest = _redeem(ledger, call, first, live)
        if picked >= 0:
            which, row, scope = which * 0, picked, narrowest
    return which, row, live, scope


@triton.jit
def _mark_rows(
    ledger: tl.tensor,
    call: tl.tuple,
    view: View,
    start: tl.tensor,
    stop: tl.tensor,
    top: tl.tensor,
) -> tl.tensor:
    """Mark this share's bad rows. Returns the row that opened the step's first hit, or -1.

    `top` is the share's largest key.
    """
    columns = columns_of(view)
    opener = integer(-1)
    row = start // columns
    while row * columns < stop:
        first, last = tl.maximum(start, row * columns), tl.minimum(stop, (row + 1) * columns)
        flags = integer(0)
        if top > view[layout.LIMIT]:  # noqa: SIM102
            if peak(view, first, last) > view[layout.LIMIT]:
                flags = field(view, layout.FLAG_SHIFT)
        # Only the program that holds a row's start asks whether the row is empty.
        needs_candidate = field(view, layout.RULE_SHIFT) == layout.CANDIDATES
        has_candidate = (top > 0) & (first == start) & (last == stop)
        if needs_candidate & (first == row * columns) & ~has_candidate:  # noqa: SIM102
            if is_empty(view, row):
                flags = field(view, layout.FLAG_SHIFT) | layout.EMPTY_ROW
        if flags != 0:
            opened = _mark(ledger, call, view, row, flags)
            opener = tl.where(opened == 1, row, opener)
        row += 1
    return opener


@triton.jit
def _mark(
    ledger: tl.tensor, call: tl.tuple, view: View, row: tl.tensor, flags: tl.tensor
) -> tl.tensor:
    """Note one bad row, unless it was bad earlier. Returns the hit's number if this opened it."""
    space = untag(call[layout.SPACE])
    site = untag(call[layout.SITE])
    last_row = tl.load(ledger + layout.MARKS_SIZE + space) - 1
    place = tl.minimum(untag(call[layout.ROW_BASE]) + row, last_row)
    word = ledger + tl.load(ledger + layout.MARKS_AT + space) + (place >> 3)
    shift = (place & 7) * 8
    mark = tl.atomic_or(word, 0) >> shift
    last = tl.atomic_or(ledger + layout.LAST_HIT, 0)
    # Launches run one after another, so all of this launch's programs reach the same number.
    is_open = (last & 0x7FFFFFFF) == site + 1
    number = (last >> 32) + tl.where(is_open, 0, 1)
    earlier = mark & layout.MARK_HIT
    is_new = ((earlier == 0) | (earlier == number)) & ((mark & layout.MARK_IGNORED) == 0)
    opened = integer(0)
    if is_new & ((mark & layout.MARK_POISONED) != 0) & (untag(call[layout.EXPECTS_POISON]) != 0):
        tl.atomic_or(word, integer(layout.MARK_IGNORED) << shift)
    elif is_new & (number <= layout.MAX_HITS):
        hit = ledger + layout.HITS + (number - 1) * layout.HIT_WORDS
        before = tl.atomic_cas(ledger + layout.LAST_HIT, last, number << 32 | (site + 1))
        if (before >> 32) < number:
            opened = number
            tl.store(hit + layout.HIT_SITE, site)
            tl.store(hit + layout.HIT_ROWS, view[layout.SIZES])
        tl.atomic_or(hit + layout.HIT_FLAGS, flags)
        tl.atomic_or(word, number << shift)
    return opened


@triton.jit
def _take_arena(ledger: tl.tensor, call: tl.tuple) -> tl.tensor:
    is_muted = (_flags(ledger, call) & layout.MUTED) != 0
    wanted = tl.where(is_muted, 0, tl.load(ledger + layout.ARMED))
    is_taken = tl.atomic_max(ledger + layout.TAKEN, wanted) < wanted
    tl.store(ledger + layout.SNAPSHOT, wanted, mask=is_taken)
    return is_taken


@triton.jit
def _redeem(ledger: tl.tensor, call: tl.tuple, first: View, live: tl.tensor) -> tl.tuple:
    """Spend the ticket on a healthy call. Returns the row to centre on, or -1, and the scope.

    Only the last program to finish knows that none of the others has a hit. It borrows the arena
    without taking it, so a hit at any later site may overwrite the copy.
    """
    flags, row = _flags(ledger, call), integer(-1)
    rows = tl.minimum(live, first[layout.SIZES])
    rule = field(first, layout.RULE_SHIFT)
    is_scanned = (rule != layout.UNSCANNED) & (rule != layout.HAZARD)
    if ((flags & layout.WANTED) != 0) & is_scanned & (rows > 0):
        programs = tl.num_programs(0) * tl.num_programs(1)
        if tl.atomic_add(ledger + layout.FINISHED, 1) == programs - 1:
            tl.atomic_xchg(ledger + layout.FINISHED, 0)
            is_free = tl.atomic_or(ledger + layout.TAKEN, 0) < tl.load(ledger + layout.ARMED)
            if is_free & (tl.atomic_or(ledger + layout.LAST_HIT, 0) == 0):
                ticket = tl.load(ledger + layout.TICKET)
                if tl.atomic_max(ledger + layout.SPENT, ticket) < ticket:
                    tl.store(ledger + layout.REDEEMED, untag(call[layout.SITE]) + 1)
                    row = tl.load(ledger + layout.STEP) * layout.ROW_PICKER % rows
    is_narrow = (flags & layout.ONE_REQUEST_WANTED) != 0
    return row, tl.where(is_narrow, integer(layout.ONE_REQUEST), integer(layout.ALL))


@triton.jit
def _flags(ledger: tl.tensor, call: tl.tuple) -> tl.tensor:
    return tl.load(ledger + tl.load(ledger + layout.FLAGS_AT) + untag(call[layout.SITE]))
