"""The sampler's sites: the scans around top-k/top-p and the draw, and each request's parameters.

The observers in `Scans` follow a step's logits through the stages, and scan them at most twice.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanprobe.device import layout
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.sampler import SAMPLER
from nanprobe.operations.sampler.diagnosis import examine
from nanprobe.operations.sampler.reference import Parameters
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Integers

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.output import GrammarOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput
    from vllm.v1.worker.gpu.sample.sampler import Sampler

_REMEMBERED = 16  # for each slot
_BUILT_IN_PROCESSORS = 3  # bias, penalties and bad words


class _Tenant(NamedTuple):
    arrival: int
    given: SamplingParams
    prompt_len: int


class SamplingHistory:
    """Remembers the sampling parameters of the latest requests in each of the runner's slots.

    vLLM keeps them in tables that the next request overwrites. Noting them as each request arrives
    costs a step nothing, and keeps the tables out of the probe.
    """

    def __init__(self) -> None:
        self.count = 0
        # Newest first. Each tuple is replaced, never changed: two threads read it.
        self._tenants: dict[int, tuple[_Tenant, ...]] = {}

    def add(self, slot: int, given: SamplingParams, prompt_len: int) -> None:
        self.count += 1
        earlier = self._tenants.get(slot, ())[: _REMEMBERED - 1]
        self._tenants[slot] = (_Tenant(self.count, given, prompt_len), *earlier)

    def parameters(self, slots: Iterable[int], count: int) -> dict[str, Any]:
        """Look up the slots' parameters as they were after `count` arrivals, if still known."""
        found = {}
        for slot in set(slots):
            tenants = (each for each in self._tenants.get(slot, ()) if each.arrival <= count)
            if tenant := next(tenants, None):
                found[str(slot)] = asdict(_translate(tenant.given, tenant.prompt_len))
        return found


def _translate(given: SamplingParams, prompt_len: int) -> Parameters:
    biases = given.logit_bias or {}
    return Parameters(
        temperature=float(given.temperature),
        top_k=max(given.top_k, 0),
        top_p=float(given.top_p),
        min_p=float(given.min_p),
        repetition_penalty=float(given.repetition_penalty),
        frequency_penalty=float(given.frequency_penalty),
        presence_penalty=float(given.presence_penalty),
        allowed_token_ids=list(given.allowed_token_ids or ()),
        biased_token_ids=list(biases),
        biases=[repr(float(bias)) for bias in biases.values()],
        min_tokens=given.min_tokens,
        prompt_len=prompt_len,
        stop_token_ids=sorted(given.all_stop_token_ids) if given.min_tokens else [],
        bad_words=[list(word) for word in given.bad_words_token_ids or ()],
        grammar=given.structured_outputs is not None,
        # 0.18 has no such parameter.
        thinking_budget=getattr(given, "thinking_token_budget", None) is not None,
    )


def leave_out(site: Site, places: Sequence[int], starts: Integers) -> int:
    """Keep these requests' rows out of the scans, and return how many rows are left to scan.

    Call it before the step's first scan of logits, because it overwrites the rows' marks.
    """
    wanted = len(starts) - 1
    # Unfinished prefills mostly come last, where leaving them out needs no launch.
    for place in reversed(places):
        if place == wanted - 1:
            wanted = place
        else:
            site.ignore_rows(int(starts[place]), int(starts[place + 1]))
    return int(starts[wanted])


def find_stage(arrivals: SamplingHistory, site: Site, snapshot: Snapshot) -> tuple[Site, Snapshot]:
    """Add the requests' parameters to a snapshot, and blame the stage that spoiled the row."""
    scalars = dict(snapshot.scalars)
    slots = snapshot.tensors["slots"].tensor.tolist() if "slots" in snapshot.tensors else []
    scalars["parameters"] = arrivals.parameters(slots, scalars.pop("arrivals"))
    snapshot = replace(snapshot, scalars=scalars)
    if (stage := examine(snapshot).stage) is None:
        return site, snapshot
    return replace(site, name=f"sampler.{stage}", kind=f"sampler.{stage}"), snapshot


def drawn_logit(logits: Tensor, tokens: Tensor) -> Tensor:
    """Gather each row's logit of its token, or NaN for an id outside the vocabulary.

    A scan reads only floats, so this turns an impossible draw into a value that it can see.
    """
    ids = tokens.view(-1, 1)
    safe = ids.clamp(0, logits.shape[1] - 1)  # or the gather would end the process
    return logits.gather(1, safe.long()).masked_fill_(safe != ids, torch.nan)


def add_sites(
    plan: Plan, custom_processors: int, refine: Callable[[Site, Snapshot], tuple[Site, Snapshot]]
) -> list[Site]:
    """Add a site for each stage. They have no group, since a step runs only those it needs."""
    sites = [
        Site(
            f"sampler.{stage}",
            SAMPLER,
            type(plan.runner.sampler).__name__,
            kind=f"sampler.{stage}",
            space=layout.LOGITS,
            scalars={"filtered": stage == "top_k_top_p", "custom_processors": custom_processors},
            value_names=("rows", "arrivals"),
            refine=refine,
        )
        for stage in ("processors", "top_k_top_p", "draw", "logprobs")
    ]
    plan.sites += sites
    return sites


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
    """The sampler's observers, in the order of a step. Their parameters have vLLM's names."""

    def __init__(self, plan: Plan, custom_processors: int, is_always_masked: bool) -> None:
        runner, self._arrivals = plan.runner, SamplingHistory()
        self._prompt_lens = runner.req_states.prompt_len.np
        self._always_masked = is_always_masked
        sites = add_sites(plan, custom_processors, functools.partial(find_stage, self._arrivals))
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
        self._wanted_rows = leave_out(self._processors, _unfinished_prefills(input_batch), starts)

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
        """Check a fused sampler's draw. It filters inside its kernel, and changes no logits."""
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
        """Let go of the logits, because vLLM's memory budget counts on their being freed."""
        self._is_sampling, self._wanted_rows, self._chunk = False, 0, None

    def _report_lost(self) -> None:
        """List the sampler as unwatched if a step bypassed it, which the ledger cannot tell."""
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
    """Find the requests whose logits vLLM samples from and then discards, by batch index."""
    if not getattr(batch, "has_prefill", True):  # which 0.27 lacks
        return []
    reached = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
    places: list[int] = np.flatnonzero(reached < batch.prefill_len_np).tolist()
    return places
