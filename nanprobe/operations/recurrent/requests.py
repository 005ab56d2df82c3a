"""Splits a recurrent call into its requests."""

import itertools
from dataclasses import dataclass

from torch import Tensor

from nanprobe.incident.snapshot import Snapshot


@dataclass(frozen=True)
class Request:
    place: int
    rows: range
    context: int  # the tokens before this call. With none, the state starts at zero
    entry: int  # in `state` and `conv_state`, or -1

    @property
    def has_lost_state(self) -> bool:
        return self.context > 0 and self.entry < 0

    def among(self, rows: Tensor) -> Tensor:
        return rows[(rows >= self.rows.start) & (rows < self.rows.stop)]


def requests_of(snapshot: Snapshot, rows: Tensor | None = None) -> list[Request]:
    """List the call's requests, or those that own any of these rows."""
    names = "query_start_loc", "seq_lens", "state_index"
    starts, lengths, entries = (snapshot.operand(name).tensor.tolist() for name in names)
    spans = (range(*pair) for pair in itertools.pairwise(starts))
    found = [
        Request(place, span, length - len(span), entry)
        for place, (span, length, entry) in enumerate(zip(spans, lengths, entries, strict=True))
    ]
    return [each for each in found if rows is None or len(each.among(rows))]
