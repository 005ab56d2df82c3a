"""Healthy exposure: how often a worker served each shape of request with no hit.

It is the baseline that tells a pattern in the incidents from a pattern in the traffic.
"""

from collections.abc import Iterator
from typing import NamedTuple

# Phase, then KV length, then requests in the batch, to a count of one request in one step.
# The two numbers are rounded down to a power of two, which bounds the table.
Exposure = dict[str, dict[str, dict[str, int]]]


class Cell(NamedTuple):
    phase: str
    kv_len: int  # from this, up to but not including twice this
    batch_size: int  # likewise
    served: int


def cells(exposure: Exposure) -> Iterator[Cell]:
    """Passes over what is not a cell, since the table may come from a stranger's file."""
    for phase, by_length in exposure.items():
        for length, by_size in by_length.items():
            for size, count in by_size.items():
                if _is_number(length) and _is_number(size) and 0 < count < 1 << 63:
                    yield Cell(phase, int(length), int(size), count)


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19
