"""The sampler's sites, and how a snapshot narrows each down to one stage."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.diagnosis.sampler import examine
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sampler_requests import Arrivals
from nanprobe.incident.snapshot import Snapshot
from nanprobe.tracer.site import Site
from nanprobe.tracer.step import Integers

_OPERANDS = OperandTable(
    [
        Operand("output", "output", rule=layout.CANDIDATES),
        Operand("logprobs", "output", rule=layout.MASKED),
        Operand("drawn_logit", "output", rule=layout.FINITE),
        # The scan of the raw logits has vouched for these, and the masks only add -inf.
        Operand("input", "input"),
        Operand("unfiltered", "inner"),
        *(Operand(name, "index") for name in ("slots", "positions", "sampled", "ranks")),
    ]
)


class SamplerSite(Site):
    """It has no group, since a step launches only the scans that its requests call for."""

    def __init__(self, stage: str, backend: str, custom_processors: int, arrivals: Arrivals):
        name = f"sampler.{stage}"
        super().__init__(name, name, backend, "sampler", _OPERANDS, layout.LOGITS)
        self.scalars = {"filtered": stage == "top_k_top_p", "custom_processors": custom_processors}
        self.value_names = ("rows", "arrivals")
        self.refine = self.find_stage
        self._arrivals = arrivals

    def leave_out(self, places: Sequence[int], starts: Integers) -> int:
        """Spares the rows of these requests, and returns how many rows are left to scan.

        Call before the step's first scan of logits: this overwrites the rows' marks.
        """
        wanted = len(starts) - 1
        # Unfinished prefills mostly come last, where leaving them out needs no launch.
        for place in reversed(places):
            if place == wanted - 1:
                wanted = place
            elif self._buffers is not None:
                rows = int(starts[place]), int(starts[place + 1])
                self._buffers.mark(layout.LOGITS, *rows, layout.MARK_IGNORED)
        return int(starts[wanted])

    def find_stage(self, snapshot: Snapshot) -> tuple[Site, Snapshot]:
        scalars = dict(snapshot.scalars)
        slots = snapshot.tensors["slots"].tensor.tolist() if "slots" in snapshot.tensors else []
        scalars["parameters"] = self._arrivals.parameters(slots, scalars.pop("arrivals"))
        snapshot = replace(snapshot, scalars=scalars)
        if (stage := examine(snapshot).stage) is None:
            return self, snapshot
        name = f"sampler.{stage}"
        return Site(name, name, self.backend, self.operation, self.operands, self.space), snapshot


def drawn_logit(logits: Tensor, tokens: Tensor) -> Tensor:
    """Each row's logit of its token, or NaN for an id outside the vocabulary.

    A scan reads floats only. This makes a draw that no sound sampler can give into a bad one.
    """
    ids = tokens.view(-1, 1)
    safe = ids.clamp(0, logits.shape[1] - 1)  # or the gather would end the process
    return logits.gather(1, safe.long()).masked_fill_(safe != ids, torch.nan)


def add_sites(
    plan: Plan, custom_processors: int, arrivals: Arrivals, kind: type[SamplerSite] = SamplerSite
) -> list[SamplerSite]:
    backend = type(plan.runner.sampler).__name__
    stages = "processors", "top_k_top_p", "draw", "logprobs"
    sites = [kind(stage, backend, custom_processors, arrivals) for stage in stages]
    for site in sites:
        plan.add(site)
    return sites
