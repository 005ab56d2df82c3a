"""Keeps bad KV blocks out of the prefix cache, until nobody holds them and they can be zeroed.

It takes no reference to a block, since vLLM reads meaning into their counts, and could not reset
its cache while one is held. So it cannot leak a block either.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.contain.messages import NULL_BLOCK

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_utils import KVCacheBlock


class Quarantine:
    def __init__(self, pool: BlockPool) -> None:
        self.held: set[int] = set()  # bad, and perhaps still some request's
        self.to_zero: set[int] = set()  # before the next step's forward
        self._pool = pool
        observe(pool, "get_new_blocks", after=self._on_handed_out)

    def add(self, blocks: Iterable[int]) -> None:
        self.held.update(blocks)
        self.held.discard(NULL_BLOCK)

    def sweep(self) -> None:
        """Call it before each step is scheduled. vLLM may have cached a block again since."""
        if not self.held:
            return
        blocks = self._pool.blocks
        self._pool.evict_blocks({at for at in self.held if blocks[at].block_hash is not None})
        self._release({at for at in self.held if not blocks[at].ref_cnt})

    def _on_handed_out(self, blocks: list[KVCacheBlock], *_: object, **__: object) -> None:
        """Catch a block whose last holder was preempted in the pass that hands it on."""
        if self.held:
            self._release(self.held.intersection(block.block_id for block in blocks))

    def _release(self, blocks: set[int]) -> None:
        self.held -= blocks
        self.to_zero |= blocks
