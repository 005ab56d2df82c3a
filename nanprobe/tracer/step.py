"""What the host knows about a step, and about a hit in it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import UNLIMITED, LedgerHit
from nanprobe.incident.record import Batch, Record, Request, SnapshotStatus
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.common.diagnosis import Finding
from nanprobe.tracer.site import Site

Integers = NDArray[np.integer[Any]]
Likeness = tuple[int, int]  # all that the ledger can tell apart: a site, and a hit's flags
_LONGEST_ID = 256


@dataclass(slots=True)
class StepBatch:
    """A step's requests. Other threads read this later, so it must own its arrays."""

    request_ids: Sequence[str]
    query_lens: Integers
    kv_lens: Integers
    prefilling: NDArray[np.bool_]
    padded_tokens: int
    # For each row space but POOLED, where each request's rows start, and where the last one's end.
    # None if rows cannot be told apart: then all are live, and only the first hit counts.
    row_starts: Sequence[Integers] | None
    graph_mode: str = "none"
    purpose: str = "serving"
    has_two_way_spans: bool = True  # whether a row may attend to a later one; True if unknown
    # These two are called after a hit, on another thread, so a healthy step pays nothing.
    # The KV blocks that hold a range of positions, for the request at a place in the batch.
    blocks: Callable[[int, range], set[int]] = lambda place, positions: set()
    # For each context chunk, the keys that the request at each place has in it.
    context_chunks: Callable[[], list[dict[int, int]]] = list

    @classmethod
    def empty(cls, purpose: str) -> "StepBatch":
        nothing, starts = np.zeros(0, int), [np.zeros(1, int)] * layout.SPACES
        return cls([], nothing, nothing, np.zeros(0, bool), 0, starts, purpose=purpose)

    def blocks_written(self, place: int) -> set[int]:
        stop = int(self.kv_lens[place])
        return self.blocks(place, range(stop - int(self.query_lens[place]), stop))

    def blocks_read(self, place: int) -> set[int]:
        return self.blocks(place, range(int(self.kv_lens[place])))

    def live_rows(self) -> list[int]:
        if self.row_starts is None:
            return [UNLIMITED] * layout.SPACES
        return [*(starts.item(-1) for starts in self.row_starts[: layout.POOLED]), UNLIMITED]

    def requests_of(self, space: int, rows: Integers, row_count: int) -> list[int]:
        """Find the batch indices of the requests that own these rows, of `row_count` in all."""
        count = len(self.request_ids)
        owners: Integers
        if space == layout.POOLED:
            return []
        if self.row_starts is not None:
            owners = np.searchsorted(self.row_starts[space], rows, side="right") - 1
        elif row_count and row_count in (count, self.padded_tokens):
            owners = rows * count // row_count
        else:
            owners = np.arange(count)
        return sorted(set(owners.tolist()))

    def requests(self, places: Iterable[int], affected: set[int]) -> list[Request]:
        return [
            Request(
                _shortened(str(self.request_ids[place])),
                "prefill" if self.prefilling[place] else "decode",
                int(self.query_lens[place]),
                int(self.kv_lens[place]),
                place in affected,
            )
            for place in places
        ]

    def to_record(self, affected: Sequence[int]) -> Batch:
        requests = self.requests(range(len(self.request_ids)), set(affected))
        chunks = [
            {requests[place].id: keys for place, keys in chunk.items()}
            for chunk in self.context_chunks()
        ]
        tokens = int(self.query_lens.sum()), self.padded_tokens
        return Batch(*tokens, requests, self.graph_mode, self.purpose, chunks)


@dataclass(frozen=True)
class Ticket:
    """A request that the first of some sites to run copy its operands to the arena."""

    number: int
    tokens: dict[int, str | None]  # for each site, that of a capture's order; None for the audit


@dataclass(frozen=True)
class Examined:
    """A fault that the host found by itself, and examined at once. No probe saw it."""

    site: Site
    affected: list[int]
    last_clean_site: str | None
    snapshot: Snapshot
    status: SnapshotStatus
    finding: Finding | None  # without one, the snapshot decides
    notes: list[str]  # evidence to add to that
    names_operation: bool


@dataclass(slots=True)
class Step:
    number: int
    time: float
    epoch: int  # of the weights
    batch: StepBatch
    lengths_on_page: bool = False
    ticket: Ticket | None = None
    restarted: Sequence[str] = ()  # requests that containment has taken off their bad KV blocks
    # What `attach` scanned on the host: each site's index, dtype and peak, in order.
    scans: list[tuple[int, torch.dtype, float]] = field(default_factory=list)
    fault: Examined | None = None


@dataclass(eq=False)
class Poison:
    """The NaN that one hit left in the KV cache, in every layer after its own."""

    step: int
    time: float
    layer: int  # the writer thread lowers it if another rank had the fault in an earlier one
    request_id: str  # one of those that were hit
    # The writer thread fills these in. The record is this rank's, until the origin's is looked up.
    incident: str | None = None
    own_record: Record | None = None


@dataclass(frozen=True)
class Hit:
    """Requests that went bad at a site, and were clean before it in that step."""

    step: Step
    site: Site
    ledger: LedgerHit
    order: int
    affected: list[int]
    last_clean_site: str | None
    unscanned: list[str]  # sites that ran since that one, and whose output could not be scanned
    earlier_site: str | None  # where other requests went bad before, in the same step
    is_aftermath: bool  # of an incident that these requests already have
    site_words: NDArray[np.int64]  # the step's, for every site
    wrote: Poison | None = None
    read: Poison | None = None  # in these requests' KV blocks, from an earlier hit
    holds_poison: bool = False  # as `read`, but in any layer, and also at a site outside them
    examined: Examined | None = None

    @property
    def likeness(self) -> Likeness:
        return self.site.index, self.ledger.flags

    @property
    def has_operands(self) -> bool:
        """Whether the arena was free, so that the probe copied the operands into it."""
        return bool(self.ledger.generation)

    @property
    def has_snapshot(self) -> bool:
        return self.has_operands or self.examined is not None

    @property
    def bad_input(self) -> bool:
        return bool(self.ledger.flags & layout.BAD_INPUT)


@dataclass(frozen=True)
class HealthyCall:
    """A healthy call that spent a ticket. It lies in the arena until a hit overwrites it."""

    step: Step
    ticket: int
    token: str | None
    site: Site
    order: int
    generation: int  # that a hit would take


@dataclass(frozen=True)
class BadNullBlock:
    """The null block, which unused block-table entries point at, went bad in a step."""

    step: Step
    sites: list[Site]  # the cache writes, in execution order
    order: int


def _shortened(name: str) -> str:
    """Shorten a request id, so that a client cannot make a record too large to read."""
    return name if len(name) <= _LONGEST_ID else f"{name[: _LONGEST_ID - 35]}...{name[-32:]}"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def in_launch_order(sites: Sequence[Site], orders: NDArray[np.int64]) -> list[Site]:
    """List the sites that ran in a step, in order."""
    return sorted(
        (site for site in sites if orders[site.index]), key=lambda site: orders[site.index]
    )
