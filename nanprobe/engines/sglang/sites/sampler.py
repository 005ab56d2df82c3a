"""The sampler, which works in place: the logits as it has adjusted them, and their softmax."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nanprobe.device import layout
from nanprobe.engines.common.patching import observe
from nanprobe.engines.sglang.plan import Plan
from nanprobe.operations.sampler import SAMPLER_STAGE
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import StepBatch

if TYPE_CHECKING:
    from sglang.srt.layers.sampler import Sampler
    from sglang.srt.sampling.sampling_params import SamplingParams

_EXTREME = 1e20  # a float32 has room for no more beside a logit and a temperature
_STAGES = {
    "processors": "the penalties, biases, masks and custom processors",
    "softmax": "the temperature and the softmax",
}


@dataclass(slots=True)
class SampledBatch(StepBatch):
    sampling: Sequence[SamplingParams] = ()  # each request's


def watch(plan: Plan) -> None:
    if plan.parallel.pp_group.is_last_rank and plan.runner.is_generation:
        _Sampler(plan, plan.runner.sampler)


class _Sampler:
    def __init__(self, plan: Plan, sampler: Sampler) -> None:
        self._plan = plan
        self._scanned = 0  # the step in which the adjusted logits last were
        self._adjusted, self._softmax = (
            plan.add(
                Site(
                    f"sampler.{name}",
                    SAMPLER_STAGE,
                    type(sampler).__name__,
                    space=layout.LOGITS,
                    scalars={"stage": stage},
                    step_scalars=_extreme_rows,
                    expects_poison=True,
                )
            )
            for name, stage in _STAGES.items()
        )
        if pipeline := sys.modules.get("sglang.srt.sampling.sampling_pipeline"):
            # With SGLANG_SANITIZE_NAN_LOGITS this comes first, and makes every value finite.
            observe(pipeline, "sanitize_nan_logits", before=self._probe_adjusted)
        observe(sampler, "forward", before=self._probe_given)
        observe(sampler, "_sample_from_probs", before=self._probe_softmax)

    def _probe_given(self, logits_output: Any, *_: Any, **__: Any) -> None:
        self._probe_adjusted(logits_output.next_token_logits)

    def _probe_adjusted(self, logits: Tensor, *_: Any, **__: Any) -> None:
        if (step := self._plan.step) and step.number != self._scanned:
            self._scanned = step.number
            self._adjusted.probe({"output": logits})

    def _probe_softmax(self, probs: Tensor, *_: Any, **__: Any) -> None:
        if self._plan.step:
            self._softmax.probe({"probabilities": probs})


def _extreme_rows(batch: StepBatch) -> dict[str, Any]:
    """List the requests whose own parameters can overflow, which is no fault of the server."""
    assert isinstance(batch, SampledBatch)
    rows = [
        row
        for row, own in enumerate(batch.sampling)
        if own.repetition_penalty * _EXTREME < 1
        or any(not abs(bias) < _EXTREME for bias in (own.logit_bias or {}).values())
    ]
    return {"extreme_rows": rows}
