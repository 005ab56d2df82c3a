"""The plan of a draft model's layers, for a drafter that follows the target: EAGLE or MTP.

Its first pass in a step has the target's rows, and each later one has a row for each request.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from nanprobe.device import layout, ops
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.runner import RunnerSeams
from nanprobe.tracer.site import layer_index
from nanprobe.tracer.step import StepBatch

PREFIX = "draft"
_FOLLOWS_TARGET = "TargetDependentARSpeculator"


def plan_for(target: Plan) -> DraftPlan | None:
    speculator = getattr(target.runner, "speculator", None)  # which the V1 runner lacks
    is_known = any(kind.__name__ == _FOLLOWS_TARGET for kind in type(speculator).__mro__)
    return DraftPlan(target, speculator) if is_known else None


class DraftPlan(Plan):
    """Takes the same seams as the target's plan. `join` then hands its sites to that one."""

    def __init__(self, target: Plan, speculator: Any) -> None:
        vars(self).update(vars(target))
        self._target, self.model = target, speculator.model
        self.sites, self.gaps, self.traced = [], [], []
        self.skip = self.list_gap
        # At `deep`, some of its submodules would run on the rows that are sampled.
        self.level = "standard"
        self.seams = RunnerSeams(speculator)  # it has a runner's block tables and buffers
        # These two enclose the later passes, both when they are captured and when they run.
        observe(speculator, "on_multi_step_decode_end", before=partial(_rows_are, layout.TOKENS))
        observe(speculator, "on_multi_step_decode_begin", after=partial(_rows_are, layout.DRAFT))

    @property
    def batch(self) -> StepBatch | None:  # type: ignore[override]
        return self._target.batch if ops.token_rows.space == layout.TOKENS else None

    def modules(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, nn.Module]]:
        """List the modules that are not the target's too. Its layers count on from the target's."""
        shared = set(self._target.model.modules())
        named = self.model.named_modules(prefix=PREFIX, remove_duplicate=remove_duplicate)
        own = [(path, module) for path, module in named if module not in shared]
        first = min((at for path, _ in own if (at := layer_index(path)) is not None), default=0)
        shift = max(self.config.model_config.get_total_num_hidden_layers() - first, 0)
        return ((_shifted(path, shift), module) for path, module in own)

    def join(self) -> None:
        for site in self.sites:
            site.model = "draft"
            if site.space != layout.POOLED:
                self._target.add(site, traced=site in self.traced)
            elif site.feeds:
                self.skip(site.name, "a draft's experts are watched only after the ranks' sum")
        self._target.gaps += self.gaps
        self.skip = lambda site, reason: self._target.skip(site, reason)


def _rows_are(space: int, *_: Any, **__: Any) -> None:
    ops.token_rows.space = space


def _shifted(path: str, shift: int) -> str:
    if (layer := layer_index(path)) is None:
        return path
    return re.sub(rf"\.{layer}(?=\.|$)", f".{layer + shift}", path, count=1)
