"""A program's share of a tensor, and what a healthy one leaves in the ledger.

The host works out the shares, so that one load from the ledger, and no division, lies before a
program's first load of its share.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.scan import peak, vector_peak
from nanprobe.device.kernels.words import Head, View, field, integer

Shares: TypeAlias = tl.tuple  # one scan's words
# In place of a share's largest key: it is yet to be scanned, or needs no more work.
UNREAD, DONE = tl.constexpr(-1), tl.constexpr(-2)


@triton.jit
def rows_in_space(ledger: tl.tensor, head: Head) -> tl.tensor:
    return tl.load(ledger + layout.LIVE + head[layout.SPACE])


@triton.jit
def live_rows(in_space: tl.tensor, head: Head) -> tl.tensor:
    return tl.maximum(in_space - head[layout.ROW_BASE], 0)


@triton.jit
def own_row(shares: Shares) -> tl.tensor:
    """The row that holds this program's share. It is 0 where shares run across rows."""
    return tl.program_id(0).to(tl.int64) >> shares[layout.PARTS_SHIFT]


@triton.jit
def bounds(view: View, shares: Shares, live: tl.tensor) -> tl.tuple:
    """Where this program's elements start and stop. It has none if the rows there are padding."""
    rows, row, shift = view[layout.SIZES], own_row(shares), shares[layout.PARTS_SHIFT]
    rows = tl.where(field(view, layout.RULE_SHIFT) == layout.HAZARD, rows, tl.minimum(live, rows))
    rows = tl.where(shift == layout.ACROSS_ROWS, rows, tl.minimum(rows, row + 1))
    start = row * shares[layout.COLUMNS] + _into_row(shares)
    return start, tl.minimum(start + shares[layout.SHARE], rows * shares[layout.COLUMNS])


@triton.jit
def _into_row(shares: Shares) -> tl.tensor:
    part = tl.program_id(0) - (own_row(shares) << shares[layout.PARTS_SHIFT])
    return part * shares[layout.SHARE]


@triton.jit
def scan_vectors(
    ledger: tl.tensor, head: Head, view: View, shares: Shares, live: tl.tensor
) -> tl.tensor:
    """The healthy path. Returns DONE, UNREAD, or the largest key of a share that needs a look."""
    start, stop = bounds(view, shares, live)
    top, width = integer(DONE), field(view, layout.WIDTH_SHIFT)
    if (start < stop) & (shares[layout.HOP] != 0) & (view[layout.ADDRESS] & 15 == 0):
        offset = own_row(shares) * shares[layout.HOP] + _into_row(shares) * width
        top = vector_peak(view, view[layout.ADDRESS] + offset, (stop - start) * width >> 4)
        top = _noted(ledger, head, view, top)
    elif start < stop:
        top = integer(UNREAD)
    return top


@triton.jit
def scan_unread(
    ledger: tl.tensor, head: Head, view: View, shares: Shares, live: tl.tensor
) -> tl.tensor:
    """As `scan_vectors`, for a share of any layout."""
    start, stop = bounds(view, shares, live)
    return _noted(ledger, head, view, peak(view, start, stop))


@triton.jit
def site_words(ledger: tl.tensor, head: Head) -> tl.tensor:
    return ledger + layout.SITES + head[layout.SITE] * layout.SITE_WORDS


@triton.jit
def note_order(ledger: tl.tensor, head: Head, earlier_launches: tl.tensor) -> None:
    order = site_words(ledger, head) + layout.SITE_ORDER
    tl.atomic_cas(order, integer(0), earlier_launches + 1, sem="relaxed")


@triton.jit
def _noted(ledger: tl.tensor, head: Head, view: View, top: tl.tensor) -> tl.tensor:
    site, rule = site_words(ledger, head), field(view, layout.RULE_SHIFT)
    if tl.program_id(1) == 0:
        word = field(view, layout.DTYPE_SHIFT) << 32 | top
        tl.atomic_max(site + layout.SITE_PEAK, word, sem="relaxed")
    is_bad = top > view[layout.LIMIT]
    tl.store(site + layout.SITE_HAZARD, 1, mask=is_bad & (rule == layout.HAZARD))
    return tl.where((is_bad & (rule != layout.HAZARD)) | (rule == layout.CANDIDATES), top, DONE)
