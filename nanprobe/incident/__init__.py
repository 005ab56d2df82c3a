"""The files that a worker writes and the commands read. docs/reference/format.md specifies them.

Fields that are read from a file hold these enums as plain text, because a later release may add
values to them.
"""

from enum import StrEnum, auto


class Cause(StrEnum):
    """Why a site went bad. `operations/summary.py` has the wording of each."""

    EMPTY_ROW = auto()
    BAD_WEIGHT = auto()
    BAD_INPUT = auto()
    CACHE = auto()
    CACHE_TAIL = auto()
    PADDING_LEAK = auto()
    MASKED_ROW = auto()
    OVERFLOW = auto()
    COMPUTED = auto()
    MISMATCH = auto()
    MANUAL = auto()
    UNKNOWN = auto()


class Outcome(StrEnum):
    """What containment did with a request."""

    RETRIED = auto()
    FAILED = auto()
    REJECTED = auto()  # its own sampling parameters left it no token
    MOVED = auto()  # it was not hit, but held a bad KV block, and so was computed again


class Role(StrEnum):
    """What a tensor is to the call that it was saved from."""

    OUTPUT = auto()
    INPUT = auto()
    CACHE = auto()  # written by earlier steps
    WEIGHT = auto()
    INDEX = auto()
    INNER = auto()  # an intermediate value


class SnapshotState(StrEnum):
    NONE = auto()
    PENDING = auto()
    PARTIAL = auto()
    COMPLETE = auto()
