"""Launches the Triton kernels. Each has one variant, so nothing compiles while serving."""

from collections.abc import Sequence

import torch
import triton

from nanprobe.device import layout
from nanprobe.device.arguments import Describer, tagged
from nanprobe.device.kernels import entry, held
from nanprobe.device.kernels.launcher import Launcher
from nanprobe.device.kernels.page_index import index_pages
from nanprobe.device.kernels.states import scan_states_after, scan_states_before

__all__ = ["begin", "index_pages", "probe", "scan_held", "scan_states_after", "scan_states_before"]

INTERPRETED = not isinstance(entry.probe_kernel, triton.JITFunction)
LAUNCHERS = {
    "begin": Launcher(entry.begin_kernel),
    "probe": Launcher(entry.probe_kernel),
    "scan": Launcher(held.scan_kernel, registers=64),
    "blame": Launcher(held.blame_kernel),
    "copy": Launcher(held.copy_kernel),
}
# Two programs on each of an H100's SMs keep its memory busy. The interpreter runs them in turn.
GPU_COPIERS = 264
_copiers = 3 if INTERPRETED else GPU_COPIERS
_describe = Describer(4 if INTERPRETED else layout.MAX_PROGRAMS)
_ONE = (1, 1, 1)


def begin(ledger: torch.Tensor, words: Sequence[int]) -> None:
    LAUNCHERS["begin"](_ONE, ledger, tagged(words))


def probe(
    ledger: torch.Tensor,
    arena: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    codes: Sequence[int],
    call: Sequence[int],
) -> None:
    (words, shares, operands, programs, scans), _alive = _describe(
        tensors, codes, call, arena.nbytes
    )
    grid = programs + 1, scans or 1, 1  # the extra program notes that the site ran
    LAUNCHERS["probe"](grid, ledger, arena, words, shares, operands)


def scan_held(
    ledger: torch.Tensor, arena: torch.Tensor, table: torch.Tensor, sizes: Sequence[int]
) -> None:
    entries, events, programs, scans = sizes
    LAUNCHERS["scan"]((programs, scans, entries), ledger, table)
    LAUNCHERS["blame"](_ONE, ledger, arena, table, tagged([entries, events]))
    LAUNCHERS["copy"]((_copiers, 1, 1), arena, table)
