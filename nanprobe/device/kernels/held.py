"""The three kernels that stand for a run of held launches: scan, blame and copy.

The scan takes the launches in no order, so it marks nothing. It notes each row's first bad launch
as an event, and one program then goes through the events in order. Until the host has filled the
table it is all zero, and the kernels do nothing.
"""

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
from nanprobe.device.kernels.shares import (
    DONE,
    UNREAD,
    live_rows,
    note_order,
    own_row,
    rows_in_space,
    scan_unread,
    scan_vectors,
)
from nanprobe.device.kernels.words import (
    HEAD_WORDS,
    View,
    await_predecessor,
    field,
    integer,
    loaded,
    untag,
)

_EVENT_LANES = tl.constexpr(256)


@triton.jit
def scan_kernel(
    ledger: tl.tensor, table: tl.tensor, overlaps: tl.constexpr, fingerprint: tl.constexpr
) -> None:
    """Axis 2 of the grid picks the launch. The other two are as in the probe."""
    await_predecessor(overlaps)
    entry, head, view, shares = _own_words(table)
    # Every space's count is loaded, since then none has to wait for the entry.
    in_space = tl.load(ledger + layout.LIVE)
    for space in tl.static_range(1, tl.constexpr(layout.SPACES)):
        count = tl.load(ledger + layout.LIVE + space)
        in_space = tl.where(head[layout.SPACE] == space, count, in_space)
    if tl.load(entry) != 0:
        live, is_paused = live_rows(in_space, head), in_space == layout.PAUSED
        if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
            note_order(ledger, head, tl.load(ledger + layout.LAUNCHES) + tl.program_id(2))
            if (tl.load(ledger + layout.TICKET) != 0) & ~is_paused:  # noqa: SIM102
                if is_wanted(ledger, head) & (rows_to_pick_from(view, live) > 0):
                    _post(table, integer(0), integer(layout.TICKET_SCAN), integer(0))
        if ~is_paused:
            top = scan_vectors(ledger, head, view, shares, live)
            if top != DONE:
                _look_closer(ledger, table, top)


@triton.jit(noinline=True)
def _look_closer(ledger: tl.tensor, table: tl.tensor, top: tl.tensor) -> None:
    """It loads its words afresh, so that the healthy path need not keep them."""
    entry, head, view, shares = _own_words(table)
    if top == UNREAD:
        top = scan_unread(ledger, head, view, shares, live_rows(rows_in_space(ledger, head), head))
    if top != DONE:
        is_input = field(view, layout.FLAG_SHIFT) == layout.BAD_INPUT
        place = untag(tl.load(entry + layout.ENTRY_EVENTS)) + 2 * own_row(shares) + is_input
        _post(table, place, tl.program_id(1).to(tl.int64), own_row(shares))


@triton.jit
def _own_words(table: tl.tensor) -> tl.tuple:
    entry, which = _entry(table, tl.program_id(2)), tl.program_id(1)
    words = entry + layout.ENTRY_SHARES + which * layout.SHARE_WORDS
    shares = loaded(words, tl.constexpr(layout.SHARE_WORDS), True)
    return entry, loaded(entry, HEAD_WORDS, True), _view(entry, which), shares


@triton.jit
def _post(table: tl.tensor, place: tl.tensor, which: tl.tensor, row: tl.tensor) -> None:
    order = tl.program_id(2).to(tl.int64) << 35 | which << 32 | row
    events = _entry(table, tl.num_programs(2))
    tl.atomic_max(events + place, layout.FIRST_EVENT - order, sem="relaxed")


@triton.jit
def blame_kernel(
    ledger: tl.tensor,
    arena: tl.tensor,
    table: tl.tensor,
    sizes: tl.tuple,
    overlaps: tl.constexpr,
    fingerprint: tl.constexpr,
) -> None:
    """One program. `sizes` are the numbers of the table's entries and events."""
    await_predecessor(overlaps)
    events, count = _entry(table, untag(sizes[0])), untag(sizes[1])
    is_filled = tl.load(_entry(table, 0)) != 0
    tl.atomic_add(ledger + layout.LAUNCHES, untag(sizes[0]), mask=is_filled, sem="relaxed")
    # What to copy. A hit comes after any ticket that is spent, and so replaces it.
    due, due_scan, due_row, scope = integer(-1), integer(0), integer(0), integer(0)
    event = _earliest(events, count, integer(-1))
    while event != 0:
        order = layout.FIRST_EVENT - event
        number, which, row = order >> 35, order >> 32 & 7, order & 0xFFFFFFFF
        entry = _entry(table, number)
        head = loaded(entry, HEAD_WORDS, True)
        if which == layout.TICKET_SCAN:
            live = live_rows(rows_in_space(ledger, head), head)
            row, widest = spend_ticket(ledger, head, rows_to_pick_from(_view(entry, 0), live))
            if row >= 0:
                due, due_scan, due_row, scope = number, integer(0), row, widest
        else:
            view, standing = _view(entry, which), standing_of(ledger, head, row)
            if is_news(standing):  # noqa: SIM102
                if claim_row(ledger, head, view, standing, field(view, layout.FLAG_SHIFT)) != 0:
                    due, due_scan, due_row, scope = number, which, row, integer(layout.BAD_REQUESTS)
        event = _earliest(events, count, event)
    tl.store(table + layout.COPY_IS_DUE, (due >= 0).to(tl.int64))
    if due >= 0:
        plan_copy(ledger, arena, _entry(table, due), due_scan, due_row, scope)


@triton.jit
def copy_kernel(
    arena: tl.tensor, table: tl.tensor, overlaps: tl.constexpr, fingerprint: tl.constexpr
) -> None:
    await_predecessor(overlaps)
    if tl.load(table + layout.COPY_IS_DUE) != 0:
        copy_planned(arena, tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64))


@triton.jit
def _entry(table: tl.tensor, number: tl.tensor) -> tl.tensor:
    return table + layout.ENTRIES + number * layout.ENTRY_WORDS


@triton.jit
def _view(entry: tl.tensor, which: tl.tensor) -> View:
    words = entry + layout.OPERANDS_AT + which * layout.OPERAND_WORDS
    return loaded(words, tl.constexpr(layout.OPERAND_WORDS), True)


@triton.jit
def _earliest(events: tl.tensor, count: tl.tensor, done: tl.tensor) -> tl.tensor:
    """Erase the event `done`, and return the earliest that is left, or 0."""
    best, at = tl.zeros((_EVENT_LANES,), tl.int64), integer(0)
    while at < count:
        places = at + tl.arange(0, _EVENT_LANES)
        found = tl.load(events + places, mask=places < count, other=0)
        tl.store(events + places, 0, mask=found == done)
        best = tl.maximum(best, tl.where(found == done, 0, found))
        at += _EVENT_LANES
    return tl.max(best)
