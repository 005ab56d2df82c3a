"""How an operation describes itself. This file imports no torch, so `show` can read it quickly."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, Any, cast

from nanprobe.incident import Role

if TYPE_CHECKING:
    from nanprobe.operations.common.diagnosis import Diagnosis
    from nanprobe.operations.common.reference import Reference
    from nanprobe.operations.common.replay import Replay

Release = tuple[int, int]  # an engine's major and minor version


class Keep(Enum):
    """How an operand is laid out, which decides what is copied when not all of it fits."""

    ROWS = auto()  # axis 0 is the call's rows
    HEADS = auto()  # the same, and axis 1 is the head
    KEYS = auto()  # axis 0 is the keys, and axis 1 is the head
    WHOLE = auto()
    PAGES = auto()  # a paged cache, of which only the pages that TABLE names are copied
    # If its rows have a stride of 0, they are one list, and KEY_STARTS says where each begins.
    TABLE = auto()
    LENGTHS = auto()
    QUERY_STARTS = auto()
    KEY_STARTS = auto()
    # Directly after the first operand, which then is `[slots, width]`: each row's slots, or -1.
    # That operand is scanned and kept as `[rows, choices, width]`, with zeros for a missing slot.
    MAP = auto()


class Scan(Enum):
    """What the probe takes for a fault in an operand."""

    UNSCANNED = auto()
    FINITE = auto()  # any NaN or Inf in a live row
    MASKED = auto()  # the same, except -Inf
    CANDIDATES = auto()  # as MASKED, and also a row that is all -Inf
    HAZARD = auto()  # NaN or Inf in any row. It is noted in the ledger, but is not a hit


class Columns(StrEnum):
    """What lies along a row. The values are those of a damage map's `unit`."""

    FEATURES = "columns"
    HEADS = "heads"
    VOCABULARY = "vocabulary"


@dataclass(frozen=True)
class Operand:
    """One tensor of a watched call."""

    name: str
    role: Role
    keep: Keep = Keep.ROWS
    scan: Scan = Scan.UNSCANNED
    is_structure: bool = False  # it only lays the batch out, so `minimize --random` may keep it
    is_lse: bool = False  # log-sum-exps, in float32, which are saved transposed
    columns: Columns | None = None  # if they differ from the operation's


@dataclass(frozen=True)
class Kind:
    """A value of a record's `origin.kind`, and how reports speak of it.

    `title` may use {site}, {backend} and {kernel}, which is a backend's short name. The sentences
    replace the cause's own, and may use the same fields as those in `summary.py`.
    """

    name: str
    title: str
    sentence: str = ""
    sentence_if_no_request: str = ""
    conclusion_if_computed: str = ""  # for `replay`
    part_of_layer: str = ""  # sites with the same one share a row in a report's figure
    has_one_phase: bool = False  # it runs only for prefills, or only for decodes
    has_context_chunks: bool = False
    fills_cache: bool = False  # its output is what the KV cache holds
    has_state: bool = False  # what it caches is a recurrent state, and not keys and values
    feeds_residual: bool = False  # its output is added to the residual stream


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """What a watched call computes.

    Its code is in three files of its family's folder. Each is imported on first use and holds a
    dictionary from operation to hooks: `REFERENCES` in reference.py, `DIAGNOSES` in diagnosis.py
    and `REPLAYS` in replay.py. An operation that one of them leaves out gets the default hooks.
    """

    name: str
    family: str | None  # the package
    kind: Kind
    operands: tuple[Operand, ...]
    columns: Columns = Columns.FEATURES
    rows_are_tokens: bool = True  # otherwise there is a row for each position that is sampled
    # A request's own parameters shape the output, so neither the audit nor a warning can judge it.
    follows_request: bool = False
    why_no_reference: str = ""  # completes "The reference cannot run, because"

    def operand(self, name: str) -> Operand:
        """Describe an operand. One that is not listed, such as a weight, gets the defaults."""
        return next(
            (each for each in self.operands if each.name == name), Operand(name, Role.INNER)
        )

    def operands_with(self, **roles: Role) -> list[Operand]:
        """List the operands for a site at which some of them have another role."""
        return [replace(each, role=roles.get(each.name, each.role)) for each in self.operands]

    @property
    def can_be_audited(self) -> bool:
        return self.reference is not None and not self.follows_request

    @functools.cached_property
    def reference(self) -> "Reference | None":
        return cast("Reference | None", self._hooks("reference", "REFERENCES"))

    @functools.cached_property
    def diagnosis(self) -> "Diagnosis":
        from nanprobe.operations.common.diagnosis import Diagnosis

        return self._hooks("diagnosis", "DIAGNOSES") or Diagnosis()

    @functools.cached_property
    def replay(self) -> "Replay":
        from nanprobe.operations.common.replay import Replay

        return self._hooks("replay", "REPLAYS") or Replay()

    def load(self) -> None:
        """Import all that a worker needs, so that the first fault does not wait for the disk."""
        _ = self.reference, self.diagnosis

    def _hooks(self, file: str, table: str) -> Any:
        if self.family is None or importlib.util.find_spec(f"{self.family}.{file}") is None:
            return None
        return getattr(importlib.import_module(f"{self.family}.{file}"), table).get(self)
