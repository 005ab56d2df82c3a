"""What the host knows about a step, and about a hit in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import LedgerHit
from nanprobe.incident.record import Batch, Request
from nanprobe.tracer.site import Site

Integers = NDArray[np.integer[Any]]


@dataclass(slots=True)
class StepBatch:
    """A step's requests. Other threads read this later, so it must own its arrays."""

    request_ids: Sequence[str]
    query_lens: Integers
    kv_lens: Integers
    prefilling: NDArray[np.bool_]
    padded_tokens: int
    # For each row space, where each request's rows start, and where the last one's end.
    # None if rows cannot be told apart: then all are live, and only the first hit counts.
    row_starts: Sequence[Integers] | None
    graph_mode: str = "none"

    def live_rows(self) -> list[int]:
        if self.row_starts is None:
            return [1 << 60] * layout.SPACES
        return [int(starts[-1]) for starts in self.row_starts]

    def requests_of(self, hit: LedgerHit, capacity: int) -> list[int]:
        """The places of the requests that own a hit's rows."""
        count = len(self.request_ids)
        if self.row_starts is not None:
            owners = np.searchsorted(self.row_starts[hit.space], hit.rows, side="right") - 1
        elif hit.row_count in (count, self.padded_tokens) and hit.row_count <= capacity:
            owners = hit.rows * count // hit.row_count
        else:
            owners = np.arange(count)
        return sorted(set(owners.tolist()))

    def to_record(self, affected: Sequence[int]) -> Batch:
        columns = self.prefilling.tolist(), self.query_lens.tolist(), self.kv_lens.tolist()
        hit = set(affected)
        requests = [
            Request(str(name), "prefill" if prefilling else "decode", query, kv, place in hit)
            for place, (name, prefilling, query, kv) in enumerate(
                zip(self.request_ids, *columns, strict=True)
            )
        ]
        return Batch(int(self.query_lens.sum()), self.padded_tokens, requests, self.graph_mode)


@dataclass(slots=True)
class Step:
    number: int
    time: float
    epoch: int  # of the weights
    batch: StepBatch


@dataclass(frozen=True)
class Hit:
    """Requests that went bad at a site, and were clean before it in that step."""

    step: Step
    site: Site
    ledger: LedgerHit
    order: int
    affected: list[int]
    last_clean_site: str | None
    earlier_site: str | None  # where other requests went bad before, in the same step
    is_aftermath: bool  # of an incident that these requests already have

    @property
    def bad_input(self) -> bool:
        return bool(self.ledger.flags & layout.BAD_INPUT)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
