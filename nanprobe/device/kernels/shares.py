"""A program's share of a tensor, and what a healthy one leaves in the ledger."""

import triton
import triton.language as tl

from nanprobe.device import layout
from nanprobe.device.kernels.words import View, field, untag

# In place of a share's largest key: it is yet to be scanned, or needs no more work.
UNREAD, DONE = tl.constexpr(-1), tl.constexpr(-2)


@triton.jit
def rows_in_space(ledger: tl.tensor, call: tl.tuple) -> tl.tensor:
    return tl.load(ledger + layout.LIVE + untag(call[layout.SPACE]))


@triton.jit
def live_rows(in_space: tl.tensor, call: tl.tuple) -> tl.tensor:
    return tl.maximum(in_space - untag(call[layout.ROW_BASE]), 0)


@triton.jit
def bounds(view: View, live: tl.tensor, columns: tl.tensor, share: tl.tensor) -> tl.tuple:
    """Where this program's elements start and stop. It has none if the rows there are padding."""
    rows = view[layout.SIZES]
    rows = tl.where(field(view, layout.RULE_SHIFT) == layout.HAZARD, rows, tl.minimum(live, rows))
    start = tl.program_id(0) * share
    return start, tl.minimum(start + share, rows * columns)


@triton.jit
def site_words(ledger: tl.tensor, call: tl.tuple) -> tl.tensor:
    return ledger + layout.SITES + untag(call[layout.SITE]) * layout.SITE_WORDS


@triton.jit
def note_peak(ledger: tl.tensor, call: tl.tuple, view: View, top: tl.tensor) -> tl.tensor:
    """Returns whether the share's rows need a closer look. Doing it twice changes nothing."""
    site, rule = site_words(ledger, call), field(view, layout.RULE_SHIFT)
    if tl.program_id(1) == 0:
        word = field(view, layout.DTYPE_SHIFT) << 32 | top
        tl.atomic_max(site + layout.SITE_PEAK, word, sem="relaxed")
    is_bad = top > view[layout.LIMIT]
    tl.store(site + layout.SITE_HAZARD, 1, mask=is_bad & (rule == layout.HAZARD))
    return (is_bad & (rule != layout.HAZARD)) | (rule == layout.CANDIDATES)
