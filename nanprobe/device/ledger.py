"""The ledger and the arena on the device, and a reader for a copy of the ledger."""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device import layout, ops
from nanprobe.numerics.formats import DTYPES, values_of

UNLIMITED = 1 << 60
_PEAK_FORMS = {
    x: (DTYPES.index(x), form) for x, form in ((torch.float16, "<e"), (torch.float32, "<f"))
}
_LARGEST_PEAK = torch.finfo(torch.float32).max


class Buffers:
    """The device memory that the kernels use. Only the serving thread calls these methods."""

    def __init__(
        self, device: torch.device, kernels: str, sites: int, rows: Sequence[int], arena_bytes: int
    ) -> None:
        """Allocate the buffers. `rows` is the most rows in a step, for each row space."""
        self.kernels = ops.choose_kernels(kernels, device)
        words = [0] * (layout.SITES + sites * layout.SITE_WORDS)
        self._marks_at = []
        for space, count in enumerate(rows):
            self._marks_at.append(len(words) * 8)
            words[layout.MARKS_AT + space], words[layout.MARKS_SIZE + space] = len(words), count
            words += [0] * -(-count // 8)
        self._flags_at = words[layout.FLAGS_AT] = len(words)
        # An inference tensor could not be written outside inference mode.
        with torch.inference_mode(False):
            self.ledger = torch.tensor(words + [0] * sites, dtype=torch.int64, device=device)
            self.arena = torch.empty(arena_bytes // 16 * 2, dtype=torch.int64, device=device)
        self._rows = rows

    def begin(
        self,
        step: int,
        generation: int,
        live: Sequence[int],
        mapped_blocks: int = UNLIMITED,
        ticket: int = 0,
    ) -> None:
        """Reset the ledger. The numbers go by value, since a reused buffer would race."""
        ops.begin(self.ledger, [step, generation, mapped_blocks, ticket, *live], self.kernels)

    def mark(self, space: int, start: int, stop: int, mark: int) -> None:
        """Flag rows for this step, after `begin`."""
        marks = self.ledger.view(torch.uint8)[self._marks_at[space] :][: self._rows[space]]
        marks[start:stop].fill_(mark)

    def mark_poisoned(
        self, rows: Sequence[NDArray[np.bool_]], page: torch.Tensor, words: NDArray[np.int64]
    ) -> None:
        """Flag rows of every space in one copy, after `begin`.

        It goes by way of the step's own pinned page, of which `words` is a view. Nothing else
        touches that until the step's read-back, which waits for this stream.
        """
        marks = slice(self._marks_at[0] // 8, self._flags_at)
        words[marks] = 0
        for at, flags in zip(self._marks_at, rows, strict=False):
            words.view(np.uint8)[at : at + len(flags)] = flags * layout.MARK_POISONED
        self.ledger[marks].copy_(page[marks], non_blocking=True)

    def set_flags(self, flags: Sequence[int], page: torch.Tensor, words: NDArray[np.int64]) -> None:
        """Replace every site's flags in one copy, which also goes through the step's page."""
        words[self._flags_at :] = flags
        self.ledger[self._flags_at :].copy_(page[self._flags_at :], non_blocking=True)


@dataclass(frozen=True)
class LedgerHit:
    """A site at which some rows went bad for the first time in a step."""

    site: int
    flags: int
    space: int
    rows: NDArray[np.intp]
    row_count: int  # of the bad tensor, padding included
    generation: int  # of the arena if this hit took it, else 0


def site_words(page: NDArray[np.int64], sites: int) -> NDArray[np.int64]:
    """Copy each site's words out of a host copy of the ledger."""
    return page[layout.SITES : layout.SITES + sites * layout.SITE_WORDS].reshape(sites, -1).copy()


def add_scans(words: NDArray[np.int64], scans: Sequence[tuple[int, torch.dtype, float]]) -> None:
    """Enter scans that the host made into the sites' words, after those of the probes."""
    flat = words.reshape(-1).data  # gives plain integers, several times as fast
    launches = max(flat[layout.SITE_ORDER :: layout.SITE_WORDS])
    for order, (site, dtype, peak) in enumerate(scans, launches + 1):
        # Every other dtype's peak is kept as a float32, whose range may be too small for it.
        code, form = _PEAK_FORMS.get(dtype) or _PEAK_FORMS[torch.float32]
        bits = int.from_bytes(struct.pack(form, min(abs(peak), _LARGEST_PEAK)), "little")
        at = site * layout.SITE_WORDS
        flat[at + layout.SITE_ORDER] = flat[at + layout.SITE_ORDER] or order
        flat[at + layout.SITE_PEAK] = max(flat[at + layout.SITE_PEAK], code << 32 | bits + 1)


def read_hits(page: NDArray[np.int64]) -> list[LedgerHit]:
    """Read the hits in a host copy of the ledger, in execution order."""
    hits = []
    for number in range(1, int(page[layout.LAST_HIT] >> 32) + 1):
        site, flags, row_count = page[layout.HITS + (number - 1) * layout.HIT_WORDS :][:3].tolist()
        generation = int(page[layout.SNAPSHOT]) if number == 1 else 0
        for space in range(layout.SPACES):
            marks = page[page[layout.MARKS_AT + space] :].view(np.uint8)
            marks = marks[: page[layout.MARKS_SIZE + space]]
            if len(rows := np.flatnonzero(marks & layout.MARK_HIT == number)):
                hits.append(LedgerHit(site, flags, space, rows, row_count, generation))
    return hits


def peak_limit(word: int) -> float:
    """Look up the largest finite value of the dtype that a peak word came from."""
    return torch.finfo(DTYPES[word >> 32]).max


def decode_peaks(words: NDArray[np.int64]) -> NDArray[np.float32]:
    """Turn peak words into magnitudes. A site that saw no live value gets -1."""
    codes, keys = (words >> 32).astype(np.uint8), words.astype(np.uint32)
    bits, is_seen = keys - np.uint32(1), keys > 0
    peaks = np.full(words.shape, -1, np.float32)
    for code, dtype in enumerate(DTYPES[: codes.max(initial=0) + 1]):
        if (chosen := (codes == code) & is_seen).any():
            np.copyto(peaks, _values(bits, dtype), where=chosen)
    return peaks


def _values(bits: NDArray[np.uint32], dtype: torch.dtype) -> NDArray[np.float32]:
    """Turn bits into floats, in NumPy where it can, since torch would wake its threads."""
    if dtype == torch.float32:
        return bits.view(np.float32)
    if dtype == torch.bfloat16:
        return (bits << 16).view(np.float32)
    if dtype == torch.float64:
        return values_of(torch.from_numpy(bits.astype(np.int64)), dtype).numpy()
    return _every_value(dtype).take(bits, mode="clip")


@functools.cache
def _every_value(dtype: torch.dtype) -> NDArray[np.float32]:
    return values_of(torch.arange(1 << 8 * dtype.itemsize, device="cpu"), dtype).numpy()
