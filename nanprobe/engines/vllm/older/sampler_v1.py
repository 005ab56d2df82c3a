"""The V1 sampler of 0.18 to 0.33: one scan just before top-k/top-p, and one after the draw.

It converts the logits to float32 and then works in place. Logits that already are float32 it
therefore overwrites, so those are copied first. The copies are made while vLLM measures its
memory too, and so are counted.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanprobe.device import layout
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.older import runner_v1
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites.sampler import (
    SamplingHistory,
    add_sites,
    drawn_logit,
    find_stage,
    leave_out,
)
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.strides import span_bytes, strided_view
from nanprobe.tracer.site import Site

_BUILT_IN = "vllm.v1.sample.logits_processor.builtin"


@dataclass(slots=True)
class _Draw:
    operands: dict[str, Tensor]
    unscanned: Tensor | None = None  # the logits, if they have changed since the last scan
    is_changed: bool = False  # by a grammar or a processor
    is_filtered: bool = False


def watch(plan: Plan) -> None:
    runner = plan.runner
    sampler = plan.runner.sampler
    scans = _Scans(plan)
    if plan.config.speculative_config is not None:
        plan.skip("the sampler, where it verifies drafts", "V1 samples those rows in two parts")
    observe(sampler, "forward", before=scans.on_logits, after=scans.finish, always=scans.drop)
    observe(sampler, "sample", before=scans.on_processed)
    observe(sampler.topk_topp_sampler, "forward", before=scans.before_filter, after=scans.on_drawn)
    observe(runner, "_model_forward", before=scans.leave_out_unfinished)
    observe(runner, "sample_tokens", before=scans.on_grammar)
    # Last, so that if any seam is missing the others probe nothing.
    observe(runner, "_sample", before=scans.begin, after=scans.check, always=scans.forget)


class _Scans:
    """The sampler's observers, in the order of a step. A row's slot is its batch index."""

    def __init__(self, plan: Plan) -> None:
        runner = plan.runner
        self._plan = plan
        self._arrivals = SamplingHistory()
        processors = runner.input_batch.logitsprocs.all
        self._custom = sum(type(each).__module__ != _BUILT_IN for each in processors)
        sites = add_sites(plan, self._custom, self._refine)
        self._processors, self._filter, _, self._logprobs = sites
        self._places = torch.arange(runner.max_num_reqs, dtype=torch.int32, device=runner.device)
        self._tenants: dict[int, Any] = {}  # each place's sampling parameters
        self._metadata: Any = None
        self._has_grammar = self._is_owed = False
        self._finished_rows = 0  # up to the last request whose token counts
        self._wanted_rows = 0  # none outside a step, as in profiling
        self._draw: _Draw | None = None

    def leave_out_unfinished(self, *_: Any, **__: Any) -> None:
        """Ignore unfinished prefills. Call it before the logits' scan, whose marks it erases."""
        if (batch := self._plan.batch) and batch.row_starts:
            discarded = self._plan.runner.discard_request_mask.np[: len(batch.request_ids)]
            places, starts = np.flatnonzero(discarded).tolist(), batch.row_starts[layout.LOGITS]
            self._finished_rows = leave_out(self._processors, places, starts)

    def on_grammar(self, grammar_output: Any) -> None:
        self._has_grammar = grammar_output is not None

    def begin(self, logits: Tensor, spec_decode_metadata: Any) -> None:
        if spec_decode_metadata is None and self._plan.batch:
            self._note_arrivals(self._plan.runner)
            self._wanted_rows, self._is_owed = self._finished_rows, True

    def _note_arrivals(self, runner: Any) -> None:
        batch = runner.input_batch
        if batch.sampling_metadata is self._metadata:  # renewed whenever a request moves
            return
        self._metadata = batch.sampling_metadata
        for place, name in enumerate(batch.req_ids):
            request = runner.requests[name]
            if self._tenants.get(place) is not request.sampling_params:
                self._tenants[place] = request.sampling_params
                self._arrivals.add(place, request.sampling_params, request.num_prompt_tokens)

    def on_logits(self, logits: Tensor, sampling_metadata: Any, *_: Any, **__: Any) -> None:
        self._is_owed = False
        if self._plan.is_serving and not self._wanted_rows:
            return
        is_processed = bool(self._custom) or _has_processing(sampling_metadata)
        if logits.dtype == torch.float32 and (is_processed or not sampling_metadata.all_greedy):
            logits = _copy_with_gaps(logits)
        lengths = runner_v1.seq_lens(self._plan.runner)
        operands = {"input": logits, "slots": self._places, "positions": lengths}
        self._draw = _Draw(operands, is_changed=is_processed or self._has_grammar)

    def on_processed(self, logits: Tensor, *_: Any, **__: Any) -> None:
        if self._draw and self._draw.is_changed:
            self._draw.unscanned = logits

    def before_filter(
        self, logits: Tensor, generators: Any, k: Tensor | None, p: Tensor | None
    ) -> None:
        if not (draw := self._draw):
            return
        draw.unscanned = logits  # divided by the temperature
        if k is None and p is None:
            return
        self._scan(draw, {})
        # A kernel that mistakes the stride reads the gaps, and what it read is then lost.
        if not logits.is_contiguous():
            draw.operands["unfiltered"] = _copy_with_gaps(logits)
        draw.unscanned, draw.is_filtered = logits, True

    def on_drawn(self, result: tuple[Tensor, Any], logits: Tensor, *_: Any, **__: Any) -> None:
        """Scan both the draw and the logits, since nothing says whether a fused kernel drew."""
        if (draw := self._draw) and draw.is_filtered:
            draw.operands["drawn_logit"] = drawn_logit(logits, result[0])

    def finish(self, result: Any, *_: Any, **__: Any) -> None:
        if draw := self._draw:
            drawn = {"sampled": result.sampled_token_ids}
            # With the whole vocabulary's logprobs there are no ranks.
            if (scores := result.logprobs_tensors) and len(scores.selected_token_ranks):
                drawn |= {"logprobs": scores.logprobs, "ranks": scores.selected_token_ranks}
            self._scan(draw, drawn)

    def drop(self) -> None:
        """Let go of the logits, because vLLM's memory budget counts on their being freed."""
        self._draw = None

    def check(self, *_: Any, **__: Any) -> None:
        if self._is_owed:
            self._plan.skip("sampler", "one of its wrappers no longer runs")

    def forget(self) -> None:
        self._wanted_rows, self._is_owed = 0, False

    def _refine(self, site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        """Turn the requests' lengths into positions. Doing that here spares each step a gather."""
        if saved := snapshot.tensors.get("positions"):
            positions = replace(saved, tensor=saved.tensor.long() - 1, source=None)
            snapshot = replace(snapshot, tensors=snapshot.tensors | {"positions": positions})
        return find_stage(self._arrivals, site, snapshot)

    def _scan(self, draw: _Draw, drawn: dict[str, Tensor]) -> None:
        logits, draw.unscanned = draw.unscanned, None
        if not self._wanted_rows or (logits is None and "logprobs" not in drawn):
            return
        if logits is None:
            site, tensors = self._logprobs, drawn | draw.operands
        else:
            site = self._filter if draw.is_filtered else self._processors
            tensors = {"output": logits, **drawn, **draw.operands}
        wanted = {name: tensor[: self._wanted_rows] for name, tensor in tensors.items()}
        site.probe(wanted, values=(len(draw.operands["input"]), self._arrivals.count))


def _has_processing(metadata: Any) -> bool:
    """Whether a stage before the temperature changes some row."""
    processors = metadata.logitsprocs.non_argmax_invariant
    return bool(
        metadata.allowed_token_ids_mask is not None
        or metadata.bad_words_token_ids
        or not metadata.no_penalties
        or any(getattr(x, "biases", None) or getattr(x, "min_toks", None) for x in processors)
    )


def _copy_with_gaps(logits: Tensor) -> Tensor:
    return strided_view(span_bytes(logits).clone(), logits.dtype, logits.shape, logits.stride())
