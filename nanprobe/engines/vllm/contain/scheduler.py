"""The scheduler's side: what becomes of each request and KV block after a bad step."""

from __future__ import annotations

import itertools
import logging
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.contain import support, worker
from nanprobe.engines.vllm.contain.messages import (
    NULL_BLOCK,
    ORDERS_ATTRIBUTE,
    VERDICT_KEY,
    Findings,
    Orders,
    Verdict,
)
from nanprobe.engines.vllm.contain.quarantine import Quarantine
from nanprobe.errors import log
from nanprobe.incident import Outcome
from nanprobe.text import clipped, counted, listed
from nanprobe.tracer.containment import Action
from nanprobe.tracer.ration import Ration
from nanprobe.tracer.threads import LogBudget
from nanprobe.tracer.verdicts import Blame, Damage

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

# The budget counts bad steps, since one passing fault can spoil a whole batch.
RETRIED_STEPS, RETRY_SECONDS = 32, 5.0
_NEEDS = (
    "schedule",
    "update_from_output",
    "running",
    "requests",
    "finished_req_ids",
    "_preempt_request",
    "grammar_compile_error_reqs",
    "kv_cache_manager.get_block_ids",
    "kv_cache_manager.coordinator.single_type_managers",
    "kv_cache_manager.block_pool.blocks",
    "kv_cache_manager.block_pool.evict_blocks",
    "kv_cache_manager.block_pool.get_new_blocks",
)
_WITHOUT_RETRY = {
    Blame.FAULT: Outcome.FAILED,
    Blame.REQUEST: Outcome.REJECTED,
    Blame.UNSURE: Outcome.MOVED,
}
# A code, which chooses the HTTP status, and what the client is told.
_ERRORS = {
    Outcome.FAILED: (
        "internal_error",
        "The model computed NaN or Inf, so nanprobe stopped this request.",
    ),
    Outcome.REJECTED: (
        "validation_error",
        "This request's sampling parameters leave no token to choose.",
    ),
}

Table = tuple[list[int], ...]  # a request's blocks, for each group of layers


def connect(core: Any, mode: str) -> None:
    """Start containment if the scheduler and every worker can do their part."""
    if support.untested(core.vllm_config):  # the workers know, and one has said so
        return
    ask = core.model_executor.collective_rpc
    reasons = [support.missing(core.scheduler, _NEEDS), support.missing(core, ["is_sleeping"])]
    reasons += ask(worker.why_not)
    if reason := next(filter(None, reasons), ""):
        support.announce_refusal(reason, core.vllm_config)
    else:
        vars(core.scheduler)["nanprobe_warden"] = Warden(core, mode)
        log.info("nanprobe: containment is on, in the mode %s.", mode)
    ask(worker.settle, args=(reason,))


class Warden:
    """Observes the scheduler, and acts on each verdict before the step's tokens are taken."""

    def __init__(self, core: Any, mode: str) -> None:
        self._scheduler = scheduler = core.scheduler
        self._ask_workers, self._mode = core.model_executor.collective_rpc, mode
        self._core = weakref.proxy(core)  # which owns this object
        self._manager = manager = scheduler.kv_cache_manager
        self._block_sizes = [each.block_size for each in manager.coordinator.single_type_managers]
        self.quarantine = Quarantine(manager.block_pool)
        self._actions: list[Action] = []
        # The steps that were scheduled last. They include all that are in flight.
        self._steps: deque[SchedulerOutput] = deque(
            maxlen=scheduler.vllm_config.max_concurrent_batches + 1
        )
        self._retried: weakref.WeakSet[Request] = weakref.WeakSet()
        self._retries = Ration(RETRIED_STEPS, RETRY_SECONDS)
        self._log, self._budget_log = LogBudget(burst=64, interval=60), LogBudget(1, interval=60)
        observe(scheduler, "schedule", before=self._sweep, after=self._send_orders)
        observe(scheduler, "update_from_output", before=self._read_verdict)

    def _sweep(self, *_: object, **__: object) -> None:
        self.quarantine.sweep()

    def _send_orders(self, step: SchedulerOutput, *_: object, **__: object) -> None:
        self._steps.append(step)
        if not (self.quarantine.to_zero or self._actions):
            return
        # A sleeping engine still runs empty steps, and its cache may have no memory behind it.
        if step.total_num_scheduled_tokens or not self._core.is_sleeping():
            setattr(step, ORDERS_ATTRIBUTE, Orders(self.quarantine.to_zero, self._actions))
            self.quarantine.to_zero, self._actions = set(), []

    def _read_verdict(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> None:
        counts: dict[Any, Any] | None = model_runner_output.num_nans_in_logits
        if counts and (verdict := counts.pop(VERDICT_KEY, None)):
            earlier_first = itertools.dropwhile(lambda x: x is not scheduler_output, self._steps)
            self._contain(verdict, list(earlier_first))

    def _contain(self, verdict: Verdict, steps: Sequence[SchedulerOutput]) -> None:
        """`steps` has the bad step, and then those that are in flight behind it."""
        spoilt: dict[Request, Damage] = {}
        for name, damage in verdict.damage.items():
            request = self._scheduler.requests.get(name)
            # The step after a bad one was already in flight, and its output is dropped anyway.
            if request and not (request.drop_stale_output and request.num_stale_output_tokens):
                spoilt[request] = damage
        tables = {
            request: self._manager.get_block_ids(request.request_id)
            for request in self._scheduler.running
        }
        # Each request's blocks before its first bad token, and the rest.
        halves = {
            request: self._split(tables[request], _first_position(request) + damage.token)
            for request, damage in spoilt.items()
            if request in tables and damage.token is not None
        }
        written = {block for _, rest in halves.values() for ids in rest for block in ids}
        written.discard(NULL_BLOCK)
        findings = self._scan([earlier for earlier, _ in halves.values()], written)
        bad, holders = self._spread(written | findings.bad, tables, steps[1:])

        # What a request left behind may have a new and sound holder, so that one runs on.
        gone = verdict.blocks.keys() - {request.request_id for request in halves}
        left = set().union(*(verdict.blocks[name] for name in gone))
        for step in steps[1:]:
            left -= getattr(step, ORDERS_ATTRIBUTE, Orders()).zero
        suspect = bad | findings.unreadable | left
        # A request reads a partly filled block through a copy, so either end may stay cached.
        for pair in _copies_in(steps):
            if not suspect.isdisjoint(pair):
                suspect.update(pair)
        inherited = written | (findings.bad & self.quarantine.held)
        victims = {x for x, (earlier, _) in halves.items() if _holds_any(earlier, inherited)}
        new = suspect - self.quarantine.held
        self.quarantine.add(new | verdict.draft_blocks)

        # One that vLLM has preempted meanwhile could not have its earlier blocks scanned.
        outcomes = self._decide(spoilt, excused=victims | (spoilt.keys() - tables.keys()))
        outcomes |= dict.fromkeys(holders - outcomes.keys(), Outcome.MOVED)
        self._take_off(outcomes)
        if outcomes or new:
            self._report(Action({x.request_id: y for x, y in outcomes.items()}, len(new)))
            # An idle scheduler would send no orders. A request's end, told again, makes it send.
            self._scheduler.finished_req_ids.update(gone - self._scheduler.requests.keys())

    def _split(self, table: Table, position: int) -> tuple[Table, Table]:
        """Cut a table before the block that holds this position."""
        cuts = [(ids, position // size) for ids, size in zip(table, self._block_sizes, strict=True)]
        return tuple(ids[:at] for ids, at in cuts), tuple(ids[at:] for ids, at in cuts)

    def _scan(self, tables: Sequence[Table], known: set[int]) -> Findings:
        """Have the workers look for NaN in these blocks, which holds up the server meanwhile.

        The verdict cannot know of a stray write, nor of a bad write on a rank that does not reply.
        """
        by_group = [
            sorted(set().union(*lists) - known - {NULL_BLOCK})
            for lists in zip(*tables, strict=True)
        ]
        found = Findings()
        for each in self._ask_workers(worker.scan, args=(by_group,)) if any(by_group) else ():
            found.bad |= each.bad
            found.unreadable |= each.unreadable
        return found

    def _spread(
        self, bad: set[int], tables: Mapping[Request, Table], later_steps: Sequence[SchedulerOutput]
    ) -> tuple[set[int], set[Request]]:
        """Add all that is computed or copied from the bad blocks, and find who holds any of it."""
        copies = _copies_in(later_steps)
        holders: set[Request] = set()
        known = 0
        while len(bad) > known:
            known = len(bad)
            bad.update([target for source, target in copies if source in bad])
            for request, table in tables.items():
                if _holds_any(table, bad):
                    holders.add(request)
                    first = min(
                        place * size
                        for ids, size in zip(table, self._block_sizes, strict=True)
                        for place, block in enumerate(ids)
                        if block in bad
                    )
                    bad.update(*self._split(table, first)[1])
                    bad.discard(NULL_BLOCK)
        return bad, holders

    def _decide(
        self, spoilt: Mapping[Request, Damage], excused: set[Request]
    ) -> dict[Request, Outcome]:
        """Choose each outcome. An excused request's hit is not held against it."""
        outcomes = {request: _WITHOUT_RETRY[damage.blame] for request, damage in spoilt.items()}
        deserving = {
            request
            for request, damage in spoilt.items()
            if damage.blame is Blame.FAULT and (request in excused or request not in self._retried)
        }
        if self._mode != "retry" or not deserving:
            return outcomes
        if not self._retries.take(time.monotonic()):
            self._budget_log.log(logging.WARNING, "the retry budget is spent, so requests fail.")
            return outcomes
        self._retried.update(deserving - excused)
        return outcomes | dict.fromkeys(deserving, Outcome.RETRIED)

    def _take_off(self, outcomes: Mapping[Request, Outcome]) -> None:
        """Drop these requests' output in flight, and send them back to the queue, or end them."""
        from vllm.outputs import RequestError

        scheduler, now = self._scheduler, time.monotonic()
        # Each goes to the front of the queue, so this keeps their order.
        for request in [each for each in reversed(scheduler.running) if each in outcomes]:
            scheduler._preempt_request(request, now, drop_stale_output=True)
            scheduler.running.remove(request)
        for request, outcome in outcomes.items():
            request.drop_stale_output = True  # also if vLLM has preempted it already
            if error := _ERRORS.get(outcome):
                # The one list from which vLLM ends a request, in this call, with a message.
                scheduler.grammar_compile_error_reqs[request.request_id] = RequestError(*error)

    def _report(self, action: Action) -> None:
        self._actions.append(action)
        done = [
            f"{outcome} {listed(names, 3)}"
            for outcome in Outcome
            if (names := [clipped(x, 80) for x, y in action.outcomes.items() if y == outcome])
        ]
        done.append(f"evicted {counted(action.blocks, 'KV block')}")
        self._log.log(logging.WARNING, f"contained a bad step: {'; '.join(done)}.")


def _first_position(request: Request) -> int:
    """Find where the request's tokens start in the oldest step that is still in flight."""
    return request.num_computed_tokens - request.num_in_flight_tokens


def _copies_in(steps: Sequence[SchedulerOutput]) -> list[tuple[int, int]]:
    """List the source and the target of each block that these steps copy."""
    return [pair for step in steps for pair in step.kv_cache_block_copies or ()]


def _holds_any(table: Table, blocks: set[int]) -> bool:
    return not all(map(blocks.isdisjoint, table))
