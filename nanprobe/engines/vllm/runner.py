"""Where vLLM's model runner shows its steps and their tensors.

Each `on_` method installs observers that call back. The runners of earlier releases are
subclasses, in `older`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from nanprobe.device.ledger import UNLIMITED
from nanprobe.engines.common.patching import observe
from nanprobe.errors import NanprobeError
from nanprobe.tracer.step import Integers, StepBatch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.block_table import BlockTables
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# Gets a step's batch, and each request's length as the device has it.
OnStep = Callable[[StepBatch, Tensor], None]
OnLogits = Callable[[Tensor, Tensor], None]  # the logits, and the hidden states behind them
Blocks = tuple[list[int], ...]  # one list for each group of layers


@dataclass(frozen=True)
class Paging:
    """How a layer's attention kernel finds each request's pages in the KV cache."""

    page_size: int
    indices: dict[str, Tensor]  # the runner's own buffers, which every step fills in place
    pages_per_block: int = 1


class RunnerSeams:
    step_methods: tuple[str, ...] = ("prepare_inputs",)

    def __init__(self, runner: GPUModelRunner) -> None:
        self.runner = runner

    def require_steps(self) -> None:
        """Raise if steps cannot be followed, since no site would then see a live row."""
        names = *self.step_methods, "execute_model", "sample_tokens", "_dummy_run", "capture_model"
        if missing := [x for x in names if not callable(getattr(self.runner, x, None))]:
            raise NanprobeError(f"this vLLM's model runner has no {', '.join(missing)}")

    def is_last_stage(self) -> bool:
        return bool(self.runner.is_last_pp_rank)

    def takes_embeddings(self) -> bool:
        return bool(self.runner.uses_inputs_embeds and self.runner.is_first_pp_rank)

    def on_step(self, begin: OnStep) -> None:
        """Call `begin` before each forward that is not a dummy one."""
        owners = BlockOwners(self.runner)

        def prepared(batch: InputBatch, *arguments: Any) -> None:
            described = _describe(batch, self._graph_shape(*arguments))
            described.blocks = owners.freeze(batch.idx_mapping_np)
            # Only the models that let an image's tokens see each other have this table.
            if (spans := getattr(self.runner.model_state, "mm_prefix_ranges", None)) is not None:
                prompts = itertools.compress(described.request_ids, described.prefilling)
                described.has_two_way_spans = any(map(spans.get, prompts))
            begin(described, batch.seq_lens)

        observe(self.runner, "prepare_inputs", after=prepared)

    def _graph_shape(self, *arguments: Any) -> Any:
        """Pick the batch's graph description out of the arguments of `prepare_inputs`."""
        return arguments[2]

    def on_embeddings(self, probe: Callable[[Tensor | None], None]) -> None:
        for name in ("prepare_inputs_embeds", "dummy_inputs_embeds"):
            observe(self.runner.model_state, name, after=lambda result, *_, **__: probe(result))

    def on_model_output(self, probe: Callable[[Any], None]) -> None:
        """Call `probe` with the hidden states, or with what goes to the next pipeline stage."""

        def executed(result: Any, *_: Any, **__: Any) -> None:
            if getattr(result, "tensors", None):
                probe(result)
            elif result is None and (state := self.runner.execute_model_state) is not None:
                probe(state.hidden_states)

        observe(self.runner, "execute_model", after=executed)

    def on_logits(self, probe: OnLogits) -> None:
        # Not `compute_logits`: prompt logprobs call that again, on other rows.
        observe(self.runner.model_state, "compute_sample_logits", after=probe)

    def mapped_blocks(self) -> int:
        """Count the KV blocks that can be read. An extensible cache's shape has room for more."""
        if not hasattr(self.runner, "extensible_kv_cache"):  # as in earlier releases
            return UNLIMITED
        cache = self.runner.extensible_kv_cache
        return UNLIMITED if cache is None else cache.num_committed_blocks

    def paging(self, group: int, layer_name: str) -> Paging:
        """Describe a layer's paging. `group` is the index of its KV cache group."""
        tables, buffers = self.runner.block_tables, self.runner.input_buffers
        lengths = {"seq_lens": buffers.seq_lens, "query_start_loc": buffers.query_start_loc}
        block_size = tables.block_sizes[group]
        # A backend that cannot take blocks this large gets a table of its own, of smaller pages.
        for each in self.runner.attn_groups[group]:
            if each.kernel_block_size and layer_name in each.layer_names:
                assert each.kernel_block_table is not None
                split = each.kernel_block_stride or block_size // each.kernel_block_size
                indices = {"block_table": each.kernel_block_table[0], **lengths}
                return Paging(each.kernel_block_size, indices, split)
        return Paging(block_size, {"block_table": tables.input_block_tables[group], **lengths})


def _describe(batch: InputBatch, shape: BatchExecutionDescriptor) -> StepBatch:
    count = batch.num_reqs
    starts = batch.query_start_loc_np[: count + 1].copy()
    lengths = starts[1:] - starts[:-1]
    return StepBatch(
        request_ids=batch.req_ids[:count],
        query_lens=lengths,
        kv_lens=batch.num_computed_tokens_np[:count] + lengths,
        prefilling=batch.is_prefilling_np[:count].copy(),
        padded_tokens=batch.num_tokens_after_padding,
        row_starts=(starts, batch.cu_num_logits_np[: count + 1].copy(), np.arange(count + 1)),
        graph_mode=shape.cg_mode.name.lower(),
    )


class BlockOwners:
    """Tracks which KV blocks each request owns. It runs only when blocks are handed out."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self._tables: BlockTables
        self._by_slot: list[Blocks] = [()] * runner.max_num_reqs
        if hasattr(runner, "initialize_kv_cache"):
            observe(runner, "initialize_kv_cache", after=self._listen)

    def freeze(self, slots: Integers) -> Callable[[int, range], set[int]]:
        """Return a lookup of today's owners. Block lists only grow, so a shallow copy will do."""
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
    """Pick those of a request's KV blocks that hold these positions."""
    found: set[int] = set()
    for ids, size in zip(blocks, sizes, strict=False):
        found.update(ids[positions.start // size : -(-positions.stop // size)])
    return found - {0}  # the null block stands in for those that a sliding window has left
