"""The two kernels."""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.capture import capture
from nanprobe.device.kernels.claims import claim
from nanprobe.device.kernels.scan import vector_peak
from nanprobe.device.kernels.shares import (
    DONE,
    UNREAD,
    bounds,
    live_rows,
    note_peak,
    rows_in_space,
    site_words,
)
from nanprobe.device.kernels.words import field, integer, scanned_view, select, untag

SHARE_WORDS = tl.constexpr(3)
_CLEARED = tl.constexpr(1024)


@triton.jit
def begin_kernel(ledger: tl.tensor, words: tl.tuple, fingerprint: tl.constexpr) -> None:
    """Start a step. `words` are the step, generation, mapped blocks, ticket and live rows."""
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
    fingerprint: tl.constexpr,
) -> None:
    """Axis 1 of the grid picks the tensor, and axis 0 a share of its elements.

    For each scan, `shares` has the elements in a row and in a share, and the bytes from one share
    to the next, or 0 unless each is one run of whole vectors. The host works them out, so that one
    load from the ledger, and no division, lies before the first load of such a run.
    """
    program, which = tl.program_id(0), tl.program_id(1)
    in_space, has_ticket = rows_in_space(ledger, call), tl.load(ledger + layout.TICKET) != 0
    top = integer(DONE)
    if program == tl.num_programs(0) - 1:
        if which == 0:
            launches = tl.atomic_add(ledger + layout.LAUNCHES, 1, sem="relaxed")
            order = site_words(ledger, call) + layout.SITE_ORDER
            tl.atomic_cas(order, integer(0), launches + 1, sem="relaxed")
    elif in_space != layout.PAUSED:
        view = scanned_view(operands, which)
        columns, share, hop = select(shares, SHARE_WORDS, which)
        start, stop = bounds(view, live_rows(in_space, call), columns, share)
        if (start < stop) & (hop != 0) & (view[layout.ADDRESS] & 15 == 0):
            vectors = (stop - start) * field(view, layout.WIDTH_SHIFT) >> 4
            top = vector_peak(view, view[layout.ADDRESS] + program * hop, vectors)
            top = tl.where(note_peak(ledger, call, view, top), top, DONE)
        elif start < stop:
            top = integer(UNREAD)
    if (top != DONE) | has_ticket:
        # ptxas would spill on the healthy path whatever this one shares with it. The next line
        # changes nothing, but the compiler cannot know that, and selects the words afresh.
        which += (top == 1 << 62).to(tl.int32)
        view, first = scanned_view(operands, which), scanned_view(operands, 0)
        size = select(shares, SHARE_WORDS, which)[1]
        which, row, live, scope = claim(ledger, call, view, first, size, top)
        if row >= 0:
            capture(ledger, arena, call, operands, which, row, live, scope)
