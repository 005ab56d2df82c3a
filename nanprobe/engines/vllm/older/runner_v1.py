"""The V1 model runner of 0.18 to 0.33.

It is the default in 0.18 and 0.20, and for most MoE models in 0.27 and 0.28. Its batch is
persistent. Every step compacts and reorders it in place, so a step's description is copied out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.runner import Blocks, OnLogits, OnStep, Paging, RunnerSeams, holding
from nanprobe.tracer.step import StepBatch


def is_present(runner: Any) -> bool:
    return hasattr(runner, "_prepare_inputs") and hasattr(runner, "input_batch")


def seq_lens(runner: Any) -> Tensor:
    """Find the KV lengths on the device. In 0.18 they are paired with a host copy."""
    lengths: Tensor = getattr(runner.seq_lens, "gpu", runner.seq_lens)
    return lengths


class RunnerV1(RunnerSeams):
    runner: Any  # not today's class
    step_methods = ("_prepare_inputs", "_determine_batch_execution_and_padding")

    def is_last_stage(self) -> bool:
        from vllm.distributed import get_pp_group

        return bool(get_pp_group().is_last_rank)

    def takes_embeddings(self) -> bool:
        from vllm.distributed import get_pp_group

        runner = self.runner
        has_images = runner.supports_mm_inputs and not runner.model_config.is_encoder_decoder
        return bool((has_images or runner.enable_prompt_embeds) and get_pp_group().is_first_rank)

    def on_step(self, begin: OnStep) -> None:
        runner = self.runner
        drafts: list[Sequence[int] | None] = []  # has an entry from one seam to the next

        def prepared(result: tuple[Tensor, Any], *_: Any, **__: Any) -> None:
            drafts[:] = [None if result[1] is None else result[1].num_draft_tokens]

        def padded(result: tuple[Any, ...], *_: Any, **__: Any) -> None:
            if drafts:  # dummy steps also ask for a padding
                begin(_describe(runner, drafts.pop(), *result[:2]), seq_lens(runner))

        observe(runner, "_prepare_inputs", after=prepared)
        observe(runner, "_determine_batch_execution_and_padding", after=padded)

    def on_embeddings(self, probe: Callable[[Tensor | None], None]) -> None:
        observe(self.runner, "_preprocess", after=lambda result, *_, **__: probe(result[1]))
        self._vouch_in_dummy_steps(probe)

    def on_model_output(self, probe: Callable[[Any], None]) -> None:
        def ran(result: Any, *_: Any, **__: Any) -> None:
            probe(result[0] if isinstance(result, tuple) else result)  # with a drafter's extras

        observe(self.runner, "_model_forward", after=ran)
        self._vouch_in_dummy_steps(probe)

    def _vouch_in_dummy_steps(self, probe: Callable[[None], None]) -> None:
        """Mark these probes as run in warm-up, which bypasses them. A real step checks them."""
        observe(self.runner, "_dummy_run", after=lambda *_, **__: probe(None))

    def on_logits(self, probe: OnLogits) -> None:
        def executed(*_: Any, **__: Any) -> None:
            if (state := self.runner.execute_model_state) is not None:
                probe(state.logits, state.sample_hidden_states)

        observe(self.runner, "execute_model", after=executed)

    def paging(self, group: int, layer_name: str) -> Paging:
        table = self.runner.input_batch.block_table[group]
        indices = {
            "block_table": table.block_table.gpu,
            "seq_lens": seq_lens(self.runner),
            "query_start_loc": self.runner.query_start_loc.gpu,
        }
        return Paging(table.block_size, indices)


def _describe(runner: Any, drafts: Sequence[int] | None, graph_mode: Any, shape: Any) -> StepBatch:
    batch = runner.input_batch
    count = batch.num_reqs
    names, starts = batch.req_ids[:count], runner.query_start_loc.np[: count + 1].copy()
    lengths, cached = starts[1:] - starts[:-1], batch.num_computed_tokens_cpu[:count]
    places = np.arange(count + 1)
    logits_starts = places if drafts is None else places + np.cumsum([0, *drafts])
    # After a preemption, a request prefills its reply as well as its prompt.
    prefilling = (cached < batch.num_prompt_tokens[:count]) | (lengths > np.diff(logits_starts))
    # A request's lists of blocks only grow, and a preemption gives it new ones.
    held = [runner.requests[name].block_ids for name in names]
    return StepBatch(
        request_ids=names,
        query_lens=lengths,
        kv_lens=cached + lengths,
        prefilling=prefilling,
        padded_tokens=shape.num_tokens,
        row_starts=(starts, logits_starts, places),
        graph_mode=graph_mode.name.lower(),
        blocks=functools.partial(_blocks, runner.kv_cache_config.kv_cache_groups, held),
    )


def _blocks(groups: Sequence[Any], held: list[Blocks], place: int, positions: range) -> set[int]:
    return holding(positions, held[place], [group.kv_cache_spec.block_size for group in groups])
