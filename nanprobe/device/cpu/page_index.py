"""Gathers a step's KV pages, in plain PyTorch. It mirrors kernels/page_index.py."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from nanprobe.device.page_index import PageIndex, Requests


def index_pages(index: PageIndex, requests: Requests) -> None:
    count, size, slots = len(requests.rows), index.page_size, requests.slots
    lengths = (requests.lengths[:count] + requests.extra).clamp(0, slots.shape[1])
    index.lengths.zero_()[:count] = lengths
    queries = torch.zeros_like(index.lengths)
    given = requests.query_lens
    queries[:count] = given if isinstance(given, int) else given[:count]
    index.query_starts[1:] = queries.cumsum(0)
    index.page_starts[1:] = (-(-index.lengths // size)).cumsum(0)
    rows = requests.rows.clamp(0, len(slots) - 1).tolist()
    for row, start, length in zip(rows, index.page_starts.tolist(), lengths.tolist(), strict=False):
        pages = slots[row, :length:size].clamp(min=0) // size
        room = index.pages[start : start + len(pages)]
        room.copy_(pages[: len(room)])
