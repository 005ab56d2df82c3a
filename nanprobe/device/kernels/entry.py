"""The two kernels, and the ledger's side of a hit.

A word that another program may be writing is only ever read by an atomic. Triton gives an
atomic's result to the whole program, whereas each warp does a scalar load for itself, and warps
that saw different values would part ways at a barrier.
"""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.capture import capture
from nanprobe.device.kernels.scan import is_empty, peak
from nanprobe.device.kernels.words import (
    View,
    columns_of,
    field,
    has,
    integer,
    scanned_view,
    untag,
)

# Each program scans a multiple of this many elements. Gathering is slow, so it is spread wider.
PACKED_SHARE = tl.constexpr(4096)
GATHERED_SHARE = tl.constexpr(256)
_CLEARED = tl.constexpr(1024)


@triton.jit
def begin_kernel(ledger: tl.tensor, words: tl.tuple, fingerprint: tl.constexpr) -> None:
    """Start a step. `words` are the step, the generation, the mapped slots and the live rows."""
    tl.store(ledger + layout.STEP, untag(words[0]))
    tl.store(ledger + layout.ARMED, untag(words[1]))
    tl.store(ledger + layout.MAPPED_SLOTS, untag(words[2]))
    for space in tl.static_range(tl.constexpr(layout.SPACES)):
        tl.store(ledger + layout.LIVE + space, untag(words[3 + space]))
    stop = tl.load(ledger + layout.MUTED_AT)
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
    operands: tl.tuple,
    fingerprint: tl.constexpr,
) -> None:
    """Axis 1 of the grid picks the tensor, and axis 0 a share of its live elements."""
    program, programs, which = tl.program_id(0), tl.num_programs(0) - 1, tl.program_id(1)
    site = ledger + layout.SITES + untag(call[layout.SITE]) * layout.SITE_WORDS
    if program == programs:
        if which == 0:
            launches = tl.atomic_add(ledger + layout.LAUNCHES, 1, sem="relaxed")
            tl.atomic_cas(site + layout.SITE_ORDER, integer(0), launches + 1, sem="relaxed")
    else:
        view = scanned_view(operands, which)
        live = tl.load(ledger + layout.LIVE + untag(call[layout.SPACE]))
        live = tl.maximum(live - untag(call[layout.ROW_BASE]), 0)
        rule = field(view, layout.RULE_SHIFT)
        rows = view[layout.SIZES]
        total = tl.where(rule == layout.HAZARD, rows, tl.minimum(live, rows)) * columns_of(view)
        unit = tl.where(has(view, layout.PACKED), PACKED_SHARE, GATHERED_SHARE)
        share = tl.cdiv(total, unit * programs) * unit
        start = program * share
        stop = tl.minimum(start + share, total)
        if start < stop:
            top = peak(view, start, stop)
            if which == 0:
                word = field(view, layout.DTYPE_SHIFT) << 32 | top
                tl.atomic_max(site + layout.SITE_PEAK, word, sem="relaxed")
            is_bad = top > view[layout.LIMIT]
            if rule == layout.HAZARD:
                tl.store(site + layout.SITE_HAZARD, 1, mask=is_bad)
            elif is_bad | (rule == layout.CANDIDATES):
                row = _mark_rows(ledger, call, view, start, stop, is_bad)
                if row >= 0:  # noqa: SIM102 - Triton's `and` evaluates both sides
                    if _take_arena(ledger, call):
                        capture(ledger, arena, call, operands, which, row, live)


@triton.jit
def _mark_rows(
    ledger: tl.tensor,
    call: tl.tuple,
    view: View,
    start: tl.tensor,
    stop: tl.tensor,
    is_bad: tl.tensor,
) -> tl.tensor:
    """Mark this share's bad rows. Returns the row that opened the step's first hit, or -1."""
    columns = columns_of(view)
    opener = integer(-1)
    row = start // columns
    while row * columns < stop:
        first = tl.maximum(start, row * columns)
        flags = integer(0)
        if is_bad:  # noqa: SIM102
            if peak(view, first, tl.minimum(stop, (row + 1) * columns)) > view[layout.LIMIT]:
                flags = field(view, layout.FLAG_SHIFT)
        # Only the program that holds a row's start asks whether the row is empty.
        needs_candidate = field(view, layout.RULE_SHIFT) == layout.CANDIDATES
        if needs_candidate & (first == row * columns):  # noqa: SIM102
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
    muted = tl.load(ledger + tl.load(ledger + layout.MUTED_AT) + untag(call[layout.SITE]))
    wanted = tl.where(muted == 0, tl.load(ledger + layout.ARMED), 0)
    return tl.atomic_max(ledger + layout.TAKEN, wanted) < wanted
