"""The record, `incident.json`. Keys may be added; none may be removed or change its meaning."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from nanprobe.errors import IncidentError
from nanprobe.incident import Cause, SnapshotState
from nanprobe.incident.decoding import damaged, decode, parse_json, too_new

FORMAT_VERSION = 1
WRITTEN_BY = "written_by"  # a link's relation
# Phase, then KV length, then requests in the batch, to a count of one request in one step.
# The two numbers are rounded down to a power of two, which bounds the table.
Exposure = dict[str, dict[str, dict[str, int]]]


@dataclass(frozen=True)
class Origin:
    site: str
    layer: int | None
    kind: str
    backend: str
    rank: int
    order: int = 0  # the site's place among this rank's launches in the step, from 1
    stage: int = 0  # the pipeline stage
    model: str = "target"


@dataclass(frozen=True)
class Request:
    id: str
    phase: str
    query_len: int
    kv_len: int
    affected: bool


@dataclass(frozen=True)
class Batch:
    tokens: int
    padded_tokens: int
    requests: list[Request]
    graph_mode: str = "none"
    purpose: str = "serving"  # or dummy, or warm_up
    # For each context chunk of an MLA prefill, the keys that each request has in it.
    context_chunks: list[dict[str, int]] = field(default_factory=list)

    @property
    def affected(self) -> list[Request]:
        return [request for request in self.requests if request.affected]


@dataclass(frozen=True)
class SnapshotStatus:
    state: str = SnapshotState.NONE
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Repeat:
    step: int
    time: str
    requests: list[Request]  # the affected ones
    batch_size: int = 0  # all of the step's requests; 0 if that is not known


@dataclass(frozen=True)
class Repeats:
    count: int = 0
    unexamined: int = 0  # of those, the ones with no snapshot, whose cause may have been another
    recent: list[Repeat] = field(default_factory=list)


@dataclass(frozen=True)
class Unwatched:
    site: str
    reason: str


@dataclass(frozen=True)
class Link:
    relation: str
    incident: str


@dataclass(frozen=True)
class Contained:
    """What containment did about an incident and its repeats."""

    requests: dict[str, int] = field(default_factory=dict)  # by `Outcome`
    blocks: int = 0  # KV blocks that it evicted, to be zeroed


@dataclass(frozen=True)
class Record:
    format_version: int
    id: str
    time: str
    step: int
    cause: str
    origin: Origin
    batch: Batch
    last_clean_site: str | None = None
    evidence: list[str] = field(default_factory=list)
    snapshot: SnapshotStatus = SnapshotStatus()
    repeats: Repeats = Repeats()
    links: list[Link] = field(default_factory=list)
    unwatched: list[Unwatched] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)
    worker: str = ""  # new at every start
    exposure: Exposure = field(default_factory=dict)  # that worker's, up to this step
    by_request: bool = False  # the request's own parameters caused it, and no fault of the server
    bad_weights: list[str] = field(default_factory=list)  # used before the site, and not by it
    # Set if the site computes on every replica's rows: the site at which each gets its own back.
    feeds: str | None = None
    contained: Contained | None = None

    @property
    def is_served_fault(self) -> bool:
        """Whether this is a real fault of a server, and not a capture or a minimised case."""
        return self.cause != Cause.MANUAL and not self.id.endswith(("-minimized", "-random"))

    @property
    def written_by(self) -> str | None:
        """The incident that spoilt the KV blocks which this one read, if that is known."""
        return next((each.incident for each in self.links if each.relation == WRITTEN_BY), None)

    @property
    def hits(self) -> list[Repeat]:
        """The incident's own step, and then its recent repeats."""
        first = Repeat(self.step, self.time, self.batch.affected, len(self.batch.requests))
        return [first, *self.repeats.recent]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, allow_nan=False) + "\n"


def parse_record(text: str | bytes, where: str) -> Record:
    """Parse and check a record. `where` names the file in errors."""
    data = parse_json(text, where)
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise IncidentError(
            f"{where} is not a nanprobe record: it has no valid format_version. "
            "Give the folder that nanprobe's log line names."
        )
    if version > FORMAT_VERSION:
        raise too_new(where, version, FORMAT_VERSION)
    record = decode(Record, data, where)
    try:
        datetime.fromisoformat(record.time).timestamp()
    except (ValueError, OverflowError):
        raise damaged(where, "time is not an ISO 8601 time") from None
    return record


class Cell(NamedTuple):
    phase: str
    kv_len: int  # from this, up to but not including twice this
    batch_size: int  # likewise
    served: int


def cells(exposure: Exposure) -> Iterator[Cell]:
    """Flatten an exposure table. Malformed entries are skipped, since it may be a stranger's."""
    for phase, by_length in exposure.items():
        for length, by_size in by_length.items():
            for size, count in by_size.items():
                if _is_count(length) and _is_count(size) and 0 < count < 1 << 63:
                    yield Cell(phase, int(length), int(size), count)


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19
