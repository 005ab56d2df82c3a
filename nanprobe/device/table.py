"""A table of launches on the device. Scanning it once stands for a probe at each of them."""

from collections.abc import Sequence

import torch

from nanprobe.device import layout, ops
from nanprobe.device.arguments import Arguments, Describer, tagged, untagged
from nanprobe.device.ledger import Buffers

describe = Describer(by_row=True)


class Table:
    """It must outlive every graph that scans it.

    A capture allows no copy from the host, and its allocations are not for keeping. So a table is
    made before the capture, and filled after it.
    """

    def __init__(self, buffers: Buffers, like: Sequence[Arguments]) -> None:
        """Make room for these launches, or for any first few of them."""
        self._buffers = buffers
        self.launches: Sequence[Arguments] = ()
        size = layout.ENTRIES + len(like) * layout.ENTRY_WORDS + _lay_out_events(like)[1]
        with torch.inference_mode(False):
            self.words = torch.zeros(size, dtype=torch.int64, device=buffers.ledger.device)

    def scan(self, launches: Sequence[Arguments]) -> None:
        """Launch the kernels. They do nothing until `fill` has told them of these launches."""
        sizes = [len(launches), _lay_out_events(launches)[1]]
        sizes.append(max(1, *(each.programs for each in launches)))
        sizes.append(max(1, *(each.scans for each in launches)))
        buffers = self._buffers
        ops.scan_held(buffers.ledger, buffers.arena, self.words, sizes, buffers.kernels)
        self.launches = launches

    def fill(self) -> None:
        """Copy the entries to the device. This waits for it, so it is for start-up only."""
        words: list[int] = []
        for launch, first in zip(self.launches, _lay_out_events(self.launches)[0], strict=True):
            words += (*launch.call, *launch.operands, *launch.shares, *tagged([first]))
        entries = torch.tensor(words, dtype=torch.int64, device="cpu")
        self.words[layout.ENTRIES :][: len(words)].copy_(entries)
        self.launches = ()


def _lay_out_events(launches: Sequence[Arguments]) -> tuple[list[int], int]:
    """Give the place of each launch's first row among the events, and the number of events."""
    calls = [untagged(launch.call) for launch in launches]
    rows = [0] * layout.SPACES
    for call, launch in zip(calls, launches, strict=True):
        stop = call[layout.ROW_BASE] + launch.programs  # each row has at least one
        rows[call[layout.SPACE]] = max(rows[call[layout.SPACE]], stop)
    firsts = [sum(rows[: call[layout.SPACE]]) + call[layout.ROW_BASE] for call in calls]
    return [1 + 2 * first for first in firsts], 1 + 2 * sum(rows)
