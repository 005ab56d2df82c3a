"""Remembers which hit spoilt each KV block, so that a later reader can be traced to its writer."""

from collections.abc import Container

import numpy as np

from nanprobe.tracer.step import Poison, StepBatch

_MOST_BLOCKS = 1 << 16
_SMALLEST_BLOCK = 16  # tokens. A decode can start a new block only at a multiple of this


class SpoiltBlocks:
    def __init__(self) -> None:
        # For each block, oldest first: the position from which its writer was bad, and the hit.
        self._blocks: dict[int, tuple[int, Poison]] = {}

    def add(self, batch: StepBatch, place: int, position: int, poison: Poison) -> None:
        """Note that a request's tokens are bad in this step, from `position` on."""
        for block in batch.blocks(place, range(position, int(batch.kv_lens[place]))):
            self._blocks.pop(block, None)
            self._blocks[block] = position, poison
        while len(self._blocks) > _MOST_BLOCKS:
            del self._blocks[next(iter(self._blocks))]

    def forget_reused(self, batch: StepBatch, poisoned: Container[str]) -> None:
        """Drop the blocks that a sound request writes to, since the engine has handed them on."""
        if not self._blocks:
            return
        may_start_block = (batch.query_lens > 1) | (batch.kv_lens % _SMALLEST_BLOCK == 1)
        for place in np.flatnonzero(may_start_block).tolist():
            if batch.request_ids[place] not in poisoned:
                for block in batch.blocks_written(place):
                    self._blocks.pop(block, None)

    def read_by(self, batch: StepBatch, place: int, layer: int) -> Poison | None:
        """Find the earliest poison in a request's KV blocks that can have reached this layer."""
        if not self._blocks:
            return None
        found = (self._blocks.get(block) for block in batch.blocks_read(place))
        reached = [each for each in found if each and each[1].layer <= layer]
        return min(reached, key=lambda each: each[0])[1] if reached else None
