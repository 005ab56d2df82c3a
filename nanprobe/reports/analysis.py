"""What a report learns from a snapshot. A bundle keeps it, so that it outlives the tensors.

These are the keys of `analysis.json`. Keys may be added; none may be removed or change its meaning.
"""

from dataclasses import dataclass, field
from typing import Any

from nanprobe.incident.snapshot import Source

# A cell of a damage map. The capital letter means that all of the cell is so, and not just some.
FINITE, NAN, INF, MASKED = ".", "n", "i", "m"


@dataclass(frozen=True)
class Operand:
    name: str
    role: str
    dtype: str
    shape: list[int]  # of the part that was kept
    strides: list[int]
    source: Source | None = None


@dataclass(frozen=True)
class Band:
    """Neighbouring rows that look alike."""

    first_row: int
    rows: int
    cells: str
    padding: bool = False
    blamed: bool = False  # it has rows that first went bad at this site
    request: int | None = None  # its place in the batch, if the rows are known to be one request's


@dataclass(frozen=True)
class DamageMap:
    tensor: str
    unit: str  # what the cells divide: heads, columns, or vocabulary, which is sorted by state
    first: int  # the first head or column
    count: int
    source_rows: int
    bands: list[Band]


@dataclass(frozen=True)
class ReferenceRun:
    rows: int = 0
    bad_rows: int = 0
    first_bad_stage: str | None = None
    relative_error: float | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class KernelRun:
    runs: int = 0
    failures: int = 0
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class WhatIf:
    name: str
    cures: bool | None
    reason: str | None = None


@dataclass(frozen=True)
class Replayed:
    """Part of what `nanprobe replay --json` prints."""

    reference: str
    native: str
    conclusion: str
    native_reason: str | None = None
    reference_details: ReferenceRun = ReferenceRun()
    native_details: KernelRun = KernelRun()
    what_if: list[WhatIf] = field(default_factory=list)


@dataclass(frozen=True)
class Analysis:
    format_version: int
    operation: str
    operands: list[Operand]
    scalars: dict[str, Any]  # only numbers and words, since lists may be token ids
    omitted: list[str]
    damage: list[DamageMap]
    replay: Replayed | None = None
