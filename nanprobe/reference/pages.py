"""Finds a request's pages in a snapshot of a paged KV cache."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from nanprobe.incident.snapshot import Snapshot
from nanprobe.reference.base import operand, scalar


@dataclass(frozen=True)
class PagedRequest:
    rows: torch.Tensor  # the rows asked for that it owns
    query_stop: int
    query_len: int
    length: int
    blocks: list[int]  # physical ids, in order
    places: list[int | None]  # where each lies in the saved pages; None if it was not kept
    references_null_block: bool  # in its table's entries past the length


def paged_requests(snapshot: Snapshot, rows: torch.Tensor) -> Iterator[PagedRequest]:
    """The requests that own some of `rows`."""
    starts, lengths, ids = (
        operand(snapshot, name).tensor.tolist()
        for name in ("query_start_loc", "seq_lens", "block_ids")
    )
    table, page_size = operand(snapshot, "block_table").tensor, scalar(snapshot, "page_size")
    places = {block: place for place, block in enumerate(ids)}
    for (start, stop), length, row in zip(itertools.pairwise(starts), lengths, table, strict=False):
        if len(own := rows[(rows >= start) & (rows < stop)]):
            blocks = row[: -(-max(length, 0) // page_size)].tolist()
            kept, has_null = [*map(places.get, blocks)], bool((row[len(blocks) :] == 0).any())
            yield PagedRequest(own, stop, stop - start, length, blocks, kept, has_null)
