"""Tells the tracer where a step begins and ends, and who is in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nanprobe.device.page_index import Requests
from nanprobe.engines.common.patching import observe
from nanprobe.engines.sglang.plan import Plan
from nanprobe.engines.sglang.prefixes import Prefixes
from nanprobe.engines.sglang.sites.sampler import SampledBatch
from nanprobe.errors import log
from nanprobe.tracer.tracer import Tracer

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput


class Steps:
    def __init__(self, plan: Plan, tracer: Tracer, rank: int) -> None:
        self._plan, self.tracer, self._rank = plan, tracer, rank
        self.requests: Sequence[Req] = ()  # of the batch that the scheduler is running
        self._is_speculative = bool(plan.arguments.get("speculative_algorithm"))

    def serve(self, worker: TpModelWorker) -> None:
        """Follow the steps from now on. Until then no row is live, so warm-up raises nothing."""
        plan, tracer, runner = self._plan, self.tracer, self._plan.runner
        observe(runner, "forward", before=self._begin, after=self._note_graph)
        observe(runner, "sample", always=self._end)
        observe(worker, "forward_batch_generation", after=self._end_unless_sampling_follows)
        observe(worker, "forward_batch_embedding", always=self._end)
        # A new capture runs forwards of its own, which must not find the last step's rows live.
        for capture in ("init_decode_cuda_graph", "init_prefill_cuda_graph", "init_device_graphs"):
            if hasattr(runner, capture):
                observe(runner, capture, before=self._idle, always=self._end)
        for owner, method in plan.expert_movers:
            observe(owner, method, before=self._rebalance)
        plan.is_serving, plan.reserve = True, None
        tracer.mark_ready()
        tracer.note("warm_up")
        log.info(
            "nanprobe: tracing is on at level %s on rank %d: %d sites, %d unwatched. "
            "Incidents go to %s",
            plan.level,
            self._rank,
            len(plan.sites),
            len(tracer.coverage.unwatched()),
            plan.settings.dir,
        )

    def _begin(self, forward_batch: ForwardBatch, *_: Any, **__: Any) -> None:
        plan, runner, mode = self._plan, self._plan.runner, forward_batch.forward_mode
        if mode.is_idle() or not (ids := forward_batch.rids):
            self._idle()
            return
        if getattr(forward_batch, "beam", None) is not None:
            plan.skip("a beam search's other beams", "their rows belong to no request of the batch")
        count, extra = len(ids), 0
        queries: Any = forward_batch.extend_seq_lens
        if mode.is_decode() or mode.is_target_verify():
            queries = len(forward_batch.input_ids) // forward_batch.batch_size
            query_lens, extra = np.full(count, queries), queries * mode.is_target_verify()
        else:
            query_lens = np.array(forward_batch.extend_seq_lens_cpu)[:count]
        assert runner.req_to_token_pool is not None
        rows, slots = forward_batch.req_pool_indices[:count], runner.req_to_token_pool.req_to_token
        plan.index.fill(Requests(slots, rows, forward_batch.seq_lens, queries, extra))

        by_id = {request.rid: request for request in self.requests}
        prefixes = [Prefixes.of(by_id[name]) for name in ids]
        # The host may have no lengths, or count draft tokens that the device has since rejected.
        known = None if self._is_speculative else forward_batch.seq_lens_cpu
        if known is not None:
            kv_lens = known.numpy()[:count].copy()
        elif isinstance(queries, int):
            kv_lens = np.array([each.length for each in prefixes]) + queries
        else:
            kv_lens = np.array(forward_batch.extend_prefix_lens_cpu)[:count] + query_lens
        tokens, each = np.concatenate([[0], query_lens.cumsum()]), np.arange(count + 1)
        prefilling = np.full(count, not isinstance(queries, int))
        if mode.is_mixed():  # the decodes follow the prefills
            first = getattr(forward_batch, "mixed_prefill_reqs", None)
            prefilling = query_lens > 1 if first is None else each[:-1] < first
        plan.batch = batch = SampledBatch(
            list(ids),
            query_lens,
            kv_lens,
            prefilling,
            int(tokens[-1]),
            [tokens, tokens if mode.is_target_verify() else each, each],
            blocks=lambda place, positions: prefixes[place].names(positions),
            sampling=[by_id[name].sampling_params for name in ids],
        )
        mapped = runner.max_total_num_tokens // plan.index.page_size + 1
        self.tracer.begin(batch, mapped, plan.index.lengths[:count] if known is None else None)
        plan.step = self.tracer.step

    def _note_graph(
        self, result: ModelRunnerOutput, forward_batch: ForwardBatch, *_: Any, **__: Any
    ) -> None:
        if result.can_run_graph and (batch := self._plan.batch):
            is_full = forward_batch.forward_mode.is_cuda_graph()
            batch.graph_mode = "full" if is_full else "piecewise"
            if is_full:
                batch.padded_tokens = _decode_graphs(self._plan.runner).bs * int(
                    batch.query_lens[0]
                )
            elif sizes := getattr(_prefill_graphs(self._plan.runner), "capture_num_tokens", None):
                fitting = (size for size in sizes if size >= batch.padded_tokens)
                batch.padded_tokens = min(fitting, default=batch.padded_tokens)

    def _end_unless_sampling_follows(self, result: Any, *_: Any, **__: Any) -> None:
        if getattr(result, "delay_sample_func", None) is None:
            self._end()

    def _end(self) -> None:
        self._plan.step = None
        self.tracer.end()

    def _idle(self, *_: Any, **__: Any) -> None:
        self._plan.batch = self._plan.step = None
        self.tracer.idle()

    def _rebalance(self, *_: Any, **__: Any) -> None:
        self.tracer.weights_will_change("expert_rebalance")


def _decode_graphs(runner: ModelRunner) -> Any:
    return vars(runner).get("decode_cuda_graph_runner") or vars(runner)["graph_runner"]


def _prefill_graphs(runner: ModelRunner) -> Any:
    own = vars(runner)
    return own.get("prefill_cuda_graph_runner") or own.get("piecewise_cuda_graph_runner")
