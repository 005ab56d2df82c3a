"""The sampler seam: one scan just before top-k/top-p, and one once the tokens are drawn.

The second takes the logits as they ended, and the logprobs. A fused sampler shows no filtered
logits, so there it takes each drawn token's logit. A scan that could only repeat an earlier one
is left out, so a greedy batch with no mask and no logprobs launches neither.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sampler_requests import Arrivals
from nanprobe.engines.vllm.sampler_sites import add_sites, drawn_logit

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.output import GrammarOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput
    from vllm.v1.worker.gpu.sample.sampler import Sampler

_BUILT_IN_PROCESSORS = 3  # bias, penalties and bad words


@dataclass(slots=True)
class _Chunk:
    """Rows that go through the stages together. Only a huge speculative batch has several."""

    start: int
    rows: int
    operands: dict[str, Tensor]
    unscanned: Tensor | None  # the logits, if they have changed since the last scan
    is_filtered: bool = False
    drawn_from: Tensor | None = None  # the logits, if a fused sampler took them


def watch(plan: Plan) -> None:
    sampler = sampler_of(plan)
    scans = Scans(plan, custom_processors(sampler), plan.runner.masked_token_ids is not None)
    observe(sampler, "add_request", after=scans.on_request)
    observe(sampler, "apply_sampling_params", before=scans.on_chunk)
    observe(sampler, "_sample_random", after=scans.on_drawn)
    watch_stages(plan, scans)


def sampler_of(plan: Plan) -> Sampler:
    sampler: Sampler | None = plan.runner.sampler
    assert sampler is not None, "the runner has no sampler"
    return sampler


def custom_processors(sampler: Sampler) -> int:
    return len(sampler.logits_processors) - _BUILT_IN_PROCESSORS


def watch_stages(plan: Plan, scans: Scans) -> None:
    runner, states = plan.runner, sampler_of(plan).sampling_states
    observe(states, "apply_min_p", after=scans.on_processed)  # the last stage before top-k
    observe(states, "get_top_k_top_p", after=scans.before_filter)
    observe(states, "apply_top_k_top_p", after=scans.on_filtered)  # the rejection sampler's way
    # Last, so that if any seam is missing the others stay idle.
    observe(runner, "sample", before=scans.begin, after=scans.finish, always=scans.forget)


class Scans:
    """Observers, in the order in which a step calls them. Parameters have vLLM's names."""

    def __init__(self, plan: Plan, custom_processors: int, is_always_masked: bool) -> None:
        runner, self._arrivals = plan.runner, Arrivals()
        self._prompt_lens = runner.req_states.prompt_len.np
        self._always_masked = is_always_masked
        sites = add_sites(plan, custom_processors, self._arrivals)
        self._processors, self._filter, self._draw, self._logprobs = sites
        self._plan = plan
        self._is_sampling = self._is_masked = False
        self._wanted_rows = 0  # none outside a step, as in profiling
        self._chunk: _Chunk | None = None

    def on_request(self, _: None, req_idx: int, sampling_params: SamplingParams) -> None:
        self._arrivals.add(req_idx, sampling_params, int(self._prompt_lens[req_idx]))

    def begin(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> None:
        self._is_sampling = True
        self._is_masked = self._always_masked or grammar_output is not None
        starts = input_batch.cu_num_logits_np[: input_batch.num_reqs + 1]
        self._wanted_rows = self._processors.leave_out(_unfinished_prefills(input_batch), starts)

    def on_chunk(
        self,
        logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: NDArray[np.int32],
        pos: Tensor,
        *_: object,
        **__: object,
    ) -> None:
        if self._plan.batch and not self._is_sampling:
            self._report_lost()
        if not self._wanted_rows:
            return
        start = 0
        if previous := self._chunk:
            self._scan(previous, {})
            start = previous.start + previous.rows
        operands = {"input": logits, "slots": expanded_idx_mapping, "positions": pos}
        self._chunk = _Chunk(start, len(logits), operands, logits if self._is_masked else None)

    def on_processed(self, _: None, logits: Tensor, *__: object, **___: object) -> None:
        if self._chunk:
            self._chunk.unscanned = logits

    def before_filter(self, limits: tuple[object, ...], *_: object, **__: object) -> None:
        top_k, top_p = limits[:2]
        if self._chunk and (top_k is not None or top_p is not None):
            self._scan(self._chunk, {})
            self._chunk.is_filtered = True

    def on_filtered(self, logits: Tensor, *_: object, **__: object) -> None:
        if self._chunk and self._chunk.is_filtered:
            self._chunk.unscanned = logits

    def on_drawn(
        self,
        result: tuple[Tensor, Tensor],
        processed_logits: Tensor,
        expanded_idx_mapping: Tensor,
        idx_mapping_np: NDArray[np.int32],
        pos: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        has_topp_only_rows: bool,
        use_fused_sampler: bool,
    ) -> None:
        if use_fused_sampler:
            self.on_fused(*result)
        else:
            self.on_filtered(result[1])

    def on_fused(self, tokens: Tensor, logits: Tensor) -> None:
        """It filters inside its kernel, and leaves the logits as they were scanned."""
        if (chunk := self._chunk) and chunk.is_filtered:
            chunk.operands["drawn_logit"], chunk.drawn_from = drawn_logit(logits, tokens), logits

    def finish(
        self, result: tuple[SamplerOutput, Tensor, Tensor], *_: object, **__: object
    ) -> None:
        if chunk := self._chunk:
            drawn = {"sampled": result[0].sampled_token_ids}
            if scores := result[0].logprobs_tensors:
                drawn |= {"logprobs": scores.logprobs, "ranks": scores.selected_token_ranks}
            # After several chunks, or with several tokens a request, these count other rows.
            rows = -1 if chunk.start else chunk.rows
            self._scan(chunk, {name: each for name, each in drawn.items() if len(each) == rows})
        elif self._plan.batch and self._wanted_rows:
            self._report_lost()

    def forget(self) -> None:
        """vLLM's memory budget counts on the logits being freed."""
        self._is_sampling, self._wanted_rows, self._chunk = False, 0, None

    def _report_lost(self) -> None:
        """A step may need no scan, so the ledger cannot vouch for the wrappers. They do."""
        self._plan.skip("sampler", "one of its wrappers no longer runs")

    def _scan(self, chunk: _Chunk, drawn: dict[str, Tensor]) -> None:
        logits, chunk.unscanned = chunk.unscanned, None
        if logits is not None:
            site = self._filter if chunk.is_filtered else self._processors
            tensors = {"output": logits, **drawn, **chunk.operands}
        elif chunk.drawn_from is not None:
            site, tensors = self._draw, {**drawn, **chunk.operands, "unfiltered": chunk.drawn_from}
        elif "logprobs" in drawn:
            site, tensors = self._logprobs, drawn | chunk.operands
        else:
            return
        if (wanted := self._wanted_rows - chunk.start) <= 0:
            return
        if wanted < chunk.rows:
            tensors = {name: tensor[:wanted] for name, tensor in tensors.items()}
        site.probe(tensors, chunk.start, (chunk.rows, self._arrivals.count))


def _unfinished_prefills(batch: InputBatch) -> list[int]:
    """The places of the requests whose logits are sampled from and then discarded."""
    if not getattr(batch, "has_prefill", True):  # which 0.27 lacks
        return []
    reached = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
    places: list[int] = np.flatnonzero(reached < batch.prefill_len_np).tolist()
    return places
