"""Tells which requests a step has spoilt, in time for the step's own output.

The read-back thread would learn of it too late, when the bad token has been sent. So for
containment the ledger is sent right after sampling, and arrives together with the tokens.
"""

import itertools
from collections.abc import Container, Sequence, Sized
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import torch
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.device.ledger import read_hits
from nanprobe.device.link import HostLink
from nanprobe.tracer.readback.ring import Page, make_pages
from nanprobe.tracer.step import StepBatch


class Blame(Enum):
    FAULT = auto()
    REQUEST = auto()  # its own sampling parameters left it no token
    UNSURE = auto()  # it may be sound: the ledger had no room for more hits


@dataclass(frozen=True)
class Damage:
    blame: Blame
    # The first of the request's tokens in this step that went bad in a layer. None if only its
    # logits did, which leaves its KV cache clean.
    token: int | None = None


class LedgerCopies:
    """Pages for the ledger of a step that goes on, as one with a draft model does."""

    def __init__(self, link: HostLink, ledger: torch.Tensor, steps_in_flight: int) -> None:
        self._link, self._ledger, count = link, ledger, steps_in_flight + 1
        self._pages = itertools.cycle(make_pages(link, ledger, count, count * len(ledger)))

    def send(self) -> Page:
        page = next(self._pages)
        page.send(self._link, self._ledger)
        return page


def find_damage(
    ledger: NDArray[np.int64],
    batch: StepBatch,
    sampled: Sequence[Sized],
    parameter_sites: Container[int],
) -> dict[int, Damage]:
    """Find the spoilt requests, by their places in the batch.

    `sampled` has the tokens that each would be sent. `parameter_sites` are the sites that see only
    what a request's own parameters have done to sound logits.
    """
    assert batch.row_starts is not None
    hits, found = read_hits(ledger), dict[int, Damage]()
    if ledger[layout.LAST_HIT] >> 32 == layout.MAX_HITS:
        found = dict.fromkeys(range(len(batch.request_ids)), Damage(Blame.UNSURE, 0))
    for hit in (each for each in hits if each.space in (layout.TOKENS, layout.LOGITS)):
        starts = batch.row_starts[hit.space]
        owners = np.searchsorted(starts, hit.rows, side="right") - 1
        for place, first in zip(*np.unique(owners, return_index=True), strict=True):
            row, known = int(hit.rows[first] - starts[place]), found.get(place)
            token = known.token if known else None
            if hit.space == layout.TOKENS:
                found[int(place)] = Damage(Blame.FAULT, row if token is None else min(row, token))
            # Nobody gets the rows of an unfinished prefill, nor those after a rejected draft.
            elif row < len(sampled[place]) and (known is None or known.blame is Blame.UNSURE):
                is_own = hit.site in parameter_sites and hit.flags & layout.EMPTY_ROW
                found[int(place)] = Damage(Blame.REQUEST if is_own else Blame.FAULT, token)
    return found
