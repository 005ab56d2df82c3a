"""A worker's side: adds the verdict to each step's output, and carries out the orders."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nanprobe.device import layout
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.contain import cache, support
from nanprobe.engines.vllm.contain.messages import (
    NULL_BLOCK,
    ORDERS_ATTRIBUTE,
    VERDICT_KEY,
    Findings,
    Orders,
    Verdict,
)
from nanprobe.engines.vllm.plan import Plan
from nanprobe.errors import log_failure
from nanprobe.tracer.ration import Ration
from nanprobe.tracer.site import layer_index
from nanprobe.tracer.step import Hit, StepBatch
from nanprobe.tracer.tracer import Tracer
from nanprobe.tracer.verdicts import find_damage

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.worker.gpu_worker import Worker

_ATTRIBUTE = "nanprobe_guard"  # of a worker
_JUDGE = "nanprobe_judge"  # of a step's `AsyncOutput`
_NEEDS = ("sample", "sample_tokens", "output_copy_stream", "kv_caches_by_layer")
_STARTING = "the scheduler has not started yet"
_UNHEARD = "this vLLM's engine core did not let nanprobe reach its scheduler"
_TO_THE_END = 1 << 40
# Requests whose blocks are evicted for a draft's fault. A steady one must not end prefix caching.
_DRAFT_REQUESTS, _DRAFT_SECONDS = 32, 60.0


def follow(worker: Worker, plan: Plan, tracer: Tracer) -> None:
    """Get ready to contain, if that is asked for. The scheduler has the last word."""
    mode, state = plan.settings.contain, tracer.background.containment
    state.poison_advice = support.poison_advice(plan.config, mode)
    if mode == "off":
        return
    state.refusal = support.untested(plan.config) or _STARTING
    if state.refusal is _STARTING:
        setattr(worker, _ATTRIBUTE, Guard(worker, plan, tracer))
    elif worker.rank == 0:
        support.announce_refusal(state.refusal, plan.config)


# The scheduler calls these three in every worker. An exception in one would end the server.


def why_not(worker: Any) -> str:
    """Say why this worker cannot do its part. Empty if it can."""
    if (guard := getattr(worker, _ATTRIBUTE, None)) is None:
        return f"tracing is off on rank {worker.rank}"
    try:
        return str(guard.why_not())
    except Exception as error:
        return f"this vLLM's KV cache cannot be scanned and zeroed ({error!r})"


def settle(worker: Any, refusal: str) -> None:
    try:
        if guard := getattr(worker, _ATTRIBUTE, None):
            guard.settle(refusal)
    except Exception:
        log_failure("starting containment")


def scan(worker: Any, by_group: Sequence[Sequence[int]]) -> Findings:
    try:
        return cache.scan(worker.model_runner, by_group)
    except Exception:
        log_failure("scanning KV blocks")
        return Findings(unreadable={block for blocks in by_group for block in blocks})


class Guard:
    def __init__(self, worker: Worker, plan: Plan, tracer: Tracer) -> None:
        self._plan, self._runner, self._tracer = plan, plan.runner, tracer
        self._state = tracer.background.containment
        self._finder = tracer.background.reader.finder
        self._is_first = worker.rank == 0  # it replies, and counts and speaks for all
        in_flight = plan.config.max_concurrent_batches
        self._spare = tracer.ledger_copies(in_flight) if plan.config.speculative_config else None
        # The host counts draft tokens that the device may since have rejected.
        self._slack = plan.config.num_scheduled_spec_tokens * in_flight
        self._parameter_sites = {x.index for x in plan.sites if x.kind == "sampler.processors"}
        self._sent: tuple[NDArray[np.int64], StepBatch] | None = None
        self._draft_blocks: deque[set[int]] = deque()
        self._draft_requests: deque[str] = deque(maxlen=_DRAFT_REQUESTS)
        self._draft_ration = Ration(_DRAFT_REQUESTS, _DRAFT_SECONDS)
        observe(worker, "execute_model", before=self._before_step)

    def why_not(self) -> str:
        if reason := support.missing(self._runner, _NEEDS):
            return reason
        names = {site.name for site in self._plan.sites}
        if not {"final_hidden_states", "logits", "sampler.processors"} <= names:
            return "the logits or the sampler are not watched"
        # A trial, which also loads the kernels before they are needed.
        cache.zero(self._runner, [NULL_BLOCK])
        cache.scan(self._runner, [[NULL_BLOCK]] * len(self._runner.kv_cache_config.kv_cache_groups))
        _judge_outputs()
        return ""

    def settle(self, refusal: str) -> None:
        if not refusal:
            if self._is_first:
                observe(self._runner, "sample", after=self._send_ledger)
                observe(self._runner, "sample_tokens", after=self._attach_judge)
                self._state.on_hit = self._note_draft_blocks
            self._state.mode, self._state.poison_advice = self._plan.settings.contain, ""
        self._state.refusal = refusal

    def _before_step(self, scheduler_output: SchedulerOutput, *_: Any, **__: Any) -> None:
        if self._state.is_on:
            if orders := getattr(scheduler_output, ORDERS_ATTRIBUTE, None):
                self._obey(orders)
            # An empty step may run while the engine sleeps.
            elif self._finder.saw_bad_null_block and scheduler_output.total_num_scheduled_tokens:
                self._finder.saw_bad_null_block = False
                cache.zero(self._runner, [NULL_BLOCK])
        elif self._state.refusal is _STARTING and self._plan.is_serving:
            self.settle(_UNHEARD)
            if self._is_first:
                support.announce_refusal(_UNHEARD, self._plan.config)

    def _obey(self, orders: Orders) -> None:
        """Zero the blocks. That follows the bad step on the device, and so its snapshot."""
        for action in orders.actions:
            self._tracer.note_containment(action)
            if self._is_first:
                self._state.outcomes.update(action.outcomes.values())
        # The null block may have been the cause, and is not scanned in every model.
        cache.zero(self._runner, orders.zero | {NULL_BLOCK})

    def _send_ledger(self, *_: Any, **__: Any) -> None:
        if step := self._tracer.step:  # vLLM queues the tokens' copy on that stream next
            stream = self._runner.output_copy_stream
            self._sent = self._tracer.send_ledger_before(stream, self._spare), step.batch

    def _attach_judge(self, output: Any, *_: Any, **__: Any) -> None:
        sent, self._sent = self._sent, None
        if sent and output:
            setattr(output, _JUDGE, functools.partial(self._judge, *sent))

    def _judge(
        self, ledger: NDArray[np.int64], batch: StepBatch, output: ModelRunnerOutput
    ) -> None:
        """Add the verdict, on the thread that has just waited for the step's tokens."""
        if not (ledger.item(layout.LAST_HIT) or self._draft_blocks):
            return
        verdict = Verdict()
        found = find_damage(ledger, batch, output.sampled_token_ids, self._parameter_sites)
        for place, damage in found.items():
            verdict.damage[name := batch.request_ids[place]] = damage
            if damage.token is not None:
                verdict.blocks[name] = self._blocks_from(batch, place, damage.token)
        while self._draft_blocks:
            verdict.draft_blocks |= self._draft_blocks.popleft()
        counts: dict[Any, Any] = output.num_nans_in_logits or {}
        counts[VERDICT_KEY] = verdict
        output.num_nans_in_logits = counts

    def _note_draft_blocks(self, hit: Hit) -> None:
        """A draft runs after the verdict has left, and spoils no reply, but shares the blocks."""
        if hit.site.model == "target" or (layer_index(hit.site.name) is None and not hit.bad_input):
            return
        for place in hit.affected:
            name = hit.step.batch.request_ids[place]
            if name not in self._draft_requests and self._draft_ration.take(time.monotonic()):
                self._draft_requests.append(name)
            if name in self._draft_requests:
                self._draft_blocks.append(self._blocks_from(hit.step.batch, place, 0))

    def _blocks_from(self, batch: StepBatch, place: int, token: int) -> set[int]:
        position = int(batch.kv_lens[place] - batch.query_lens[place]) + token
        return batch.blocks(place, range(max(0, position - self._slack), _TO_THE_END))


@functools.cache  # once in a process
def _judge_outputs() -> None:
    """Wrap the class, since a wrapper on each output would keep its tensors alive in a cycle."""
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    def judge(output: ModelRunnerOutput, pending: AsyncOutput) -> None:
        if add_verdict := getattr(pending, _JUDGE, None):
            add_verdict(output)

    observe(AsyncOutput, "get_output", after=judge)
