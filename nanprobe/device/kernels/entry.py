"""The kernel that starts a step, and the probe that runs at a site."""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.capture import copy_planned, plan_copy
from nanprobe.device.kernels.claims import (
    claim_row,
    is_news,
    is_wanted,
    rows_to_pick_from,
    spend_ticket,
    standing_of,
)
from nanprobe.device.kernels.scan import peak
from nanprobe.device.kernels.shares import (
    DONE,
    UNREAD,
    Shares,
    bounds,
    live_rows,
    note_order,
    own_row,
    rows_in_space,
    scan_unread,
    scan_vectors,
)
from nanprobe.device.kernels.words import (
    Head,
    View,
    await_predecessor,
    field,
    head_of,
    integer,
    scanned_view,
    select,
    untag,
)

_SHARE_WORDS = tl.constexpr(layout.SHARE_WORDS)
_CLEARED = tl.constexpr(1024)


@triton.jit
def begin_kernel(
    ledger: tl.tensor, words: tl.tuple, overlaps: tl.constexpr, fingerprint: tl.constexpr
) -> None:
    """Start a step. `words` are the step, generation, mapped blocks, ticket and live rows."""
    await_predecessor(overlaps)
    tl.store(ledger + layout.STEP, untag(words[0]))
    tl.store(ledger + layout.ARMED, untag(words[1]))
    tl.store(ledger + layout.MAPPED_BLOCKS, untag(words[2]))
    tl.store(ledger + layout.TICKET, untag(words[3]))
    for space in tl.static_range(tl.constexpr(layout.SPACES)):
        tl.store(ledger + layout.LIVE + space, untag(words[4 + space]))
    stop = tl.load(ledger + layout.FLAGS_AT)
    at = integer(layout.LAUNCHES)
    while at < stop:
        index = at + tl.arange(0, _CLEARED)
        tl.store(ledger + index, 0, mask=index < stop)
        at += _CLEARED


@triton.jit
def probe_kernel(
    ledger: tl.tensor,
    arena: tl.tensor,
    call: tl.tuple,
    shares: tl.tuple,
    operands: tl.tuple,
    overlaps: tl.constexpr,
    fingerprint: tl.constexpr,
) -> None:
    """Axis 1 of the grid picks the tensor, and axis 0 a share of its elements."""
    await_predecessor(overlaps)
    head, which = head_of(call, 0), tl.program_id(1)
    in_space, ticket = rows_in_space(ledger, head), tl.load(ledger + layout.TICKET)
    top = integer(DONE)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        if which == 0:
            note_order(ledger, head, tl.atomic_add(ledger + layout.LAUNCHES, 1, sem="relaxed"))
    elif in_space != layout.PAUSED:
        view, own = scanned_view(operands, which), select(shares, _SHARE_WORDS, which)
        top = scan_vectors(ledger, head, view, own, live_rows(in_space, head))
    has_ticket = ticket != 0
    if has_ticket:
        has_ticket = is_wanted(ledger, head)
    if (top != DONE) | has_ticket:
        # ptxas would spill on the healthy path whatever this one shares with it. The compiler
        # cannot know that `zero` is 0, and so selects the words afresh.
        zero = (ticket >> 63).to(tl.int32)
        which, head = which + zero, head_of(call, zero)
        live = live_rows(rows_in_space(ledger, head), head)
        row, scope = integer(-1), integer(layout.BAD_REQUESTS)
        if top != DONE:
            view, own = scanned_view(operands, which), select(shares, _SHARE_WORDS, which)
            row = _claim(ledger, head, view, own, live, top)
        if has_ticket:
            picked, widest = _redeem(
                ledger, head, rows_to_pick_from(scanned_view(operands, 0), live)
            )
            if picked >= 0:
                which, row, scope = which * 0, picked, widest
        if row >= 0:
            for index in tl.static_range(tl.constexpr(layout.CALL_WORDS)):
                tl.store(arena + index, call[index])
            for index in tl.static_range(tl.constexpr(layout.MAX_OPERANDS * layout.OPERAND_WORDS)):
                tl.store(arena + layout.OPERANDS_AT + index, operands[index])
            tl.debug_barrier()  # one thread stored those words, and all of them read from here on
            plan_copy(ledger, arena, arena, which.to(tl.int64), row, scope)
            tl.debug_barrier()
            # No grid barrier is needed, because the operands do not change while the probe runs.
            copy_planned(arena, integer(0), integer(1))


@triton.jit(noinline=True)
def _claim(
    ledger: tl.tensor, head: Head, view: View, shares: Shares, live: tl.tensor, top: tl.tensor
) -> tl.tensor:
    """Mark this share's bad rows. Returns the row that took the arena, or -1."""
    if top == UNREAD:
        top = scan_unread(ledger, head, view, shares, live)
    flags, row, opener = field(view, layout.FLAG_SHIFT), own_row(shares), integer(-1)
    is_bad = top > view[layout.LIMIT]
    if field(view, layout.RULE_SHIFT) == layout.CANDIDATES:  # noqa: SIM102
        if _ends_empty_row(ledger, shares, top):
            flags |= layout.EMPTY_ROW
            is_bad = flags != 0
    if is_bad & (shares[layout.PARTS_SHIFT] == layout.ACROSS_ROWS):
        start, stop = bounds(view, shares, live)
        opener = _claim_rows(ledger, head, view, shares[layout.COLUMNS], start, stop)
    elif is_bad:
        standing = standing_of(ledger, head, row)
        if is_news(standing):
            opener = tl.where(claim_row(ledger, head, view, standing, flags) != 0, row, -1)
    return opener


@triton.jit
def _claim_rows(
    ledger: tl.tensor, head: Head, view: View, columns: tl.tensor, start: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    """A share of several rows is read again, but for the rows that were bad earlier."""
    row, opener = start // columns, integer(-1)
    while row * columns < stop:
        first, last = tl.maximum(start, row * columns), tl.minimum(stop, (row + 1) * columns)
        standing = standing_of(ledger, head, row)
        if is_news(standing):  # noqa: SIM102
            if peak(view, first, last) > view[layout.LIMIT]:
                has_arena = claim_row(ledger, head, view, standing, field(view, layout.FLAG_SHIFT))
                opener = tl.where(has_arena != 0, row, opener)
        row += 1
    return opener


@triton.jit
def _ends_empty_row(ledger: tl.tensor, shares: Shares, top: tl.tensor) -> tl.tensor:
    """Whether this program is its row's last to finish, and none of them found a candidate."""
    is_empty = top == 0
    if shares[layout.PARTS_SHIFT] > 0:
        word, own = ledger + layout.TALLIES + own_row(shares), (top > 0).to(tl.int64) << 32 | 1
        tally = tl.atomic_add(word, own, sem="relaxed") + own
        is_last = (tally & 0xFFFFFFFF) * shares[layout.SHARE] >= shares[layout.COLUMNS]
        tl.atomic_xchg(word, 0, mask=is_last, sem="relaxed")  # for the step's next launch
        is_empty = is_last & (tally >> 32 == 0)
    return is_empty


@triton.jit(noinline=True)
def _redeem(ledger: tl.tensor, head: Head, rows: tl.tensor) -> tl.tuple:
    """Only the last program to finish knows that none of the others has a hit."""
    row, scope = integer(-1), integer(layout.ALL)
    if rows > 0:
        programs = tl.num_programs(0) * tl.num_programs(1)
        if tl.atomic_add(ledger + layout.FINISHED, 1) == programs - 1:
            tl.atomic_xchg(ledger + layout.FINISHED, 0)
            row, scope = spend_ticket(ledger, head, rows)
    return row, scope
