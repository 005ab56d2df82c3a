"""Follows the positions that each row chose through the block table, to the saved pages."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanprobe.errors import UnavailableError
from nanprobe.incident.snapshot import Snapshot

ROWS = 64  # at a time, since each has thousands of choices


@dataclass(frozen=True)
class Chosen:
    """Each row's choices, as [rows, choices]. The real ones come first, and -1 fills the rest."""

    positions: Tensor  # within the request
    blocks: Tensor
    offsets: Tensor  # within the block
    places: Tensor  # among all the saved slots; also -1 if the page was not kept
    # These have one column.
    own_position: Tensor
    cached: Tensor  # the request's tokens from earlier steps
    length: Tensor

    @property
    def is_real(self) -> Tensor:
        return self.positions >= 0

    @property
    def is_missing(self) -> Tensor:
        return self.is_real & (self.places < 0)


def chosen_by(snapshot: Snapshot, rows: Tensor) -> Chosen:
    """Look up the slots that these rows read. A row that no request owns reads none."""
    starts, lengths, table, ids = (
        snapshot.operand(name).tensor.long()
        for name in ("query_start_loc", "seq_lens", "block_table", "block_ids")
    )
    size = snapshot.scalar("page_size")
    if snapshot.operand("kv_cache").tensor.shape[:2] != (len(ids), size):
        raise UnavailableError("the saved pages do not fit their ids and the page size")
    owners = torch.searchsorted(starts[1:].contiguous(), rows, right=True)
    is_owned = owners < len(starts) - 1
    owners = owners.clamp(max=len(starts) - 2)[:, None]

    positions = snapshot.rows_of("topk_indices", rows, torch.int64)
    # vLLM drops a position that lies past the table's end.
    is_real = (positions >= 0) & (positions < table.shape[1] * size) & is_owned[:, None]
    is_real, order = is_real.sort(dim=1, descending=True, stable=True)
    positions = positions.gather(1, order).where(is_real, 0)
    blocks, offsets = table[owners, positions // size], positions % size

    known, pages = torch.cat([ids, ids.new_tensor([1 << 62])]).sort()
    found = torch.searchsorted(known, blocks)
    places = (pages[found] * size + offsets).where(is_real & (known[found] == blocks), -1)
    length, stop = lengths[owners], starts[owners + 1]
    return Chosen(
        positions.where(is_real, -1),
        blocks.where(is_real, -1),
        offsets.where(is_real, -1),
        places,
        own_position=length - (stop - rows[:, None]),
        cached=length - (stop - starts[owners]),
        length=length,
    )
