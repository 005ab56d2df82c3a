"""The two kernels."""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.capture import capture
from nanprobe.device.kernels.claims import mark_rows, redeem, take_arena
from nanprobe.device.kernels.scan import peak
from nanprobe.device.kernels.words import (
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
    """Start a step. `words` are the step, generation, mapped slots, ticket and live rows."""
    tl.store(ledger + layout.STEP, untag(words[0]))
    tl.store(ledger + layout.ARMED, untag(words[1]))
    tl.store(ledger + layout.MAPPED_SLOTS, untag(words[2]))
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
    operands: tl.tuple,
    fingerprint: tl.constexpr,
) -> None:
    """Axis 1 of the grid picks the tensor, and axis 0 a share of its live elements."""
    program, programs, which = tl.program_id(0), tl.num_programs(0) - 1, tl.program_id(1)
    site = ledger + layout.SITES + untag(call[layout.SITE]) * layout.SITE_WORDS
    in_space = tl.load(ledger + layout.LIVE + untag(call[layout.SPACE]))
    ticket = tl.load(ledger + layout.TICKET)
    live = tl.maximum(in_space - untag(call[layout.ROW_BASE]), 0)
    row, scope = integer(-1), integer(layout.ALL)  # the row is set if this program is to copy
    if program == programs:
        if which == 0:
            launches = tl.atomic_add(ledger + layout.LAUNCHES, 1, sem="relaxed")
            tl.atomic_cas(site + layout.SITE_ORDER, integer(0), launches + 1, sem="relaxed")
    elif in_space != layout.PAUSED:
        view = scanned_view(operands, which)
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
                row = mark_rows(ledger, call, view, start, stop, is_bad)
                if row >= 0:
                    row = tl.where(take_arena(ledger, call), row, -1)
    if ticket != 0:
        picked, narrowest = redeem(ledger, call, scanned_view(operands, 0), live)
        if picked >= 0:
            row, scope, which = picked, narrowest, which * 0
    if row >= 0:
        capture(ledger, arena, call, operands, which, row, live, scope)
