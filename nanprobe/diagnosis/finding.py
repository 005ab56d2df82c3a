"""What a diagnosis starts from, and what it ends in."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Peak:
    """The largest magnitude in one site's output."""

    site: str
    kind: str
    layer: int | None
    value: float
    limit: float  # of its dtype


@dataclass(frozen=True)
class Sighting:
    """What the ledger saw, which is known even without a snapshot."""

    bad_input: bool
    last_clean_site: str | None
    peaks: list[Peak] = field(default_factory=list)  # of the step's earlier sites, in order
    empty_row: bool = False
    unscanned: list[str] = field(default_factory=list)  # sites since the last clean one


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: list[str]
    blames_write: bool = False  # the site only read back what the cache write had just stored
    in_null_block: bool = False
