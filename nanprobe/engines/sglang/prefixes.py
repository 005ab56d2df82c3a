"""Names a request's KV slots by the prefixes that they hold.

The slots' own numbers are only on the device. But the radix cache shares a slot exactly between
requests that have the same tokens up to it, so a hash of those links a reader to its writer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req

_ODD = np.uint64(0x9E3779B97F4A7C15)


class Prefixes:
    """Holds a request's tokens and not the request, whose images a step's record must not keep."""

    def __init__(self, request: Req) -> None:
        self._parts: tuple[Sequence[int], ...] = request.origin_input_ids, request.output_ids
        self._seed = np.uint64(hash(getattr(request, "extra_key", None)) % (1 << 64))
        self._known = 0, self._seed  # so that a decode need not hash its whole prompt again

    @classmethod
    def of(cls, request: Req) -> Prefixes:
        known = vars(request)
        if (own := known.get("nanprobe_prefixes")) is None:
            own = known["nanprobe_prefixes"] = cls(request)
        return own

    @property
    def length(self) -> int:
        return sum(map(len, self._parts))

    def names(self, positions: range) -> set[int]:
        """Give a name for each position whose token the host has by now."""
        start, before = self._known
        if start > positions.start:
            start, before = 0, self._seed
        prompt, reply = self._parts
        later = slice(max(start - len(prompt), 0), max(positions.stop - len(prompt), 0))
        parts = [
            np.array(each, np.int64) for each in (prompt[start : positions.stop], reply[later])
        ]
        tokens = np.concatenate(parts).view(np.uint64)
        places = np.arange(start, start + len(tokens), dtype=np.uint64)
        sums = _mixed(_mixed(places) + tokens).cumsum() + before
        if len(sums):
            self._known = start + len(sums), sums[-1]
        return set(sums[positions.start - start :].tolist())


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for _ in range(2):
        values = (values ^ values >> np.uint64(32)) * _ODD + _ODD
    return values
