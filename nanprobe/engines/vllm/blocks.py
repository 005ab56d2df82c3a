"""Which KV blocks each request holds. The runner keeps that on the device only."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nanprobe.engines.vllm.patching import observe
from nanprobe.tracer.step import Integers

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.block_table import BlockTables
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

Blocks = tuple[list[int], ...]  # one list for each group of layers


class BlockOwners:
    """Listens as blocks are handed out, which in most steps is never."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self._tables: BlockTables
        self._by_slot: list[Blocks] = [()] * runner.max_num_reqs
        if hasattr(runner, "initialize_kv_cache"):
            observe(runner, "initialize_kv_cache", after=self._listen)

    def freeze(self, slots: Integers) -> Callable[[int, range], set[int]]:
        """A request's lists only grow, and its successor gets new ones, so a shallow copy holds."""
        return functools.partial(self._blocks, self._by_slot.copy(), slots)

    def _listen(self, *_: Any, **__: Any) -> None:
        self._tables = self._runner.block_tables
        observe(self._tables, "append_block_ids", after=self._append)

    def _append(self, _: None, req_index: int, new_block_ids: Blocks, overwrite: bool) -> None:
        if overwrite:
            self._by_slot[req_index] = tuple(list(ids) for ids in new_block_ids)
        else:
            for held, ids in zip(self._by_slot[req_index], new_block_ids, strict=False):
                held.extend(ids)

    def _blocks(
        self, by_slot: list[Blocks], slots: Integers, place: int, positions: range
    ) -> set[int]:
        return holding(positions, by_slot[slots[place]], self._tables.block_sizes)


def holding(positions: range, blocks: Blocks, sizes: Sequence[int]) -> set[int]:
    """Those of a request's blocks that hold these positions."""
    found: set[int] = set()
    for ids, size in zip(blocks, sizes, strict=False):
        found.update(ids[positions.start // size : -(-positions.stop // size)])
    return found - {0}  # the null block stands in for those that a sliding window has left
