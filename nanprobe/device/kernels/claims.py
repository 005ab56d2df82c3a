"""The ledger's side of a hit, and who gets the arena.

A word that another program may be writing is only ever read by an atomic. Triton gives an
atomic's result to the whole program, whereas each warp does a scalar load for itself, and warps
that saw different values would part ways at a barrier. A mark's atomics are relaxed, since no
program reads other memory on the strength of one.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.words import Head, View, field, integer

# A row's word of marks and the shift of its own, its mark, and this launch's hit.
Standing: TypeAlias = tl.tuple


@triton.jit
def standing_of(ledger: tl.tensor, head: Head, row: tl.tensor) -> Standing:
    space = head[layout.SPACE]
    place = tl.minimum(head[layout.ROW_BASE] + row, tl.load(ledger + layout.MARKS_SIZE + space) - 1)
    word, shift = tl.load(ledger + layout.MARKS_AT + space) + (place >> 3), (place & 7) * 8
    mark = tl.atomic_or(ledger + word, 0, sem="relaxed") >> shift
    last = tl.atomic_or(ledger + layout.LAST_HIT, 0, sem="relaxed")
    # Launches run one after another, so all of this launch's programs reach the same number.
    is_open = (last & 0x7FFFFFFF) == head[layout.SITE] + 1
    return word, shift, mark, (last >> 32) + tl.where(is_open, 0, 1)


@triton.jit
def is_news(standing: Standing) -> tl.tensor:
    """Whether a bad value in the row would matter. It does not if the row was bad earlier."""
    mark, number = standing[2], standing[3]
    earlier = mark & layout.MARK_HIT
    return ((earlier == 0) | (earlier == number)) & ((mark & layout.MARK_IGNORED) == 0)


@triton.jit
def claim_row(
    ledger: tl.tensor, head: Head, view: View, standing: Standing, flags: tl.tensor
) -> tl.tensor:
    """Note a bad row that is news. Returns 1 if it opened the first hit and took the arena."""
    word, shift, mark, number = standing
    site, has_arena = head[layout.SITE], integer(0)
    if ((mark & layout.MARK_POISONED) != 0) & (head[layout.EXPECTS_POISON] != 0):
        tl.atomic_or(ledger + word, integer(layout.MARK_IGNORED) << shift, sem="relaxed")
    elif number <= layout.MAX_HITS:
        hit = ledger + layout.HITS + (number - 1) * layout.HIT_WORDS
        latest = number << 32 | (site + 1)
        # Not a compare-and-swap, whose result Triton 3.5 cannot compile. Numbers only grow.
        before = tl.atomic_max(ledger + layout.LAST_HIT, latest, sem="relaxed")
        tl.atomic_or(hit + layout.HIT_FLAGS, flags, sem="relaxed")
        tl.atomic_or(ledger + word, number << shift, sem="relaxed")
        if (before >> 32) < number:
            tl.store(hit + layout.HIT_SITE, site)
            tl.store(hit + layout.HIT_ROWS, view[layout.SIZES])
            if number == 1:
                has_arena = _take_arena(ledger, head).to(tl.int64)
    return has_arena


@triton.jit
def _take_arena(ledger: tl.tensor, head: Head) -> tl.tensor:
    is_muted = (_flags(ledger, head) & layout.MUTED) != 0
    wanted = tl.where(is_muted, 0, tl.load(ledger + layout.ARMED))
    is_taken = tl.atomic_max(ledger + layout.TAKEN, wanted) < wanted
    tl.store(ledger + layout.SNAPSHOT, wanted, mask=is_taken)
    return is_taken


@triton.jit
def is_wanted(ledger: tl.tensor, head: Head) -> tl.tensor:
    return (_flags(ledger, head) & layout.WANTED) != 0


@triton.jit
def rows_to_pick_from(first: View, live: tl.tensor) -> tl.tensor:
    """The rows on which a healthy copy could centre. `first` is the launch's first operand."""
    rule = field(first, layout.RULE_SHIFT)
    is_scanned = (rule != layout.UNSCANNED) & (rule != layout.HAZARD)
    return tl.where(is_scanned, tl.minimum(live, first[layout.SIZES]), 0)


@triton.jit
def spend_ticket(ledger: tl.tensor, head: Head, rows: tl.tensor) -> tl.tuple:
    """Spend the ticket, once a wanted launch's marks are all made. Returns a row or -1, and scope.

    It borrows the arena without taking it, so a hit at any later site may overwrite the copy.
    """
    row = integer(-1)
    is_free = tl.atomic_or(ledger + layout.TAKEN, 0) < tl.load(ledger + layout.ARMED)
    if is_free & (tl.atomic_or(ledger + layout.LAST_HIT, 0) == 0):
        ticket = tl.load(ledger + layout.TICKET)
        if tl.atomic_max(ledger + layout.SPENT, ticket) < ticket:
            tl.store(ledger + layout.REDEEMED, head[layout.SITE] + 1)
            row = tl.load(ledger + layout.STEP) * layout.ROW_PICKER % rows
    is_narrow = (_flags(ledger, head) & layout.ONE_REQUEST_WANTED) != 0
    return row, tl.where(is_narrow, integer(layout.ONE_REQUEST), integer(layout.ALL))


@triton.jit
def _flags(ledger: tl.tensor, head: Head) -> tl.tensor:
    return tl.load(ledger + tl.load(ledger + layout.FLAGS_AT) + head[layout.SITE])
