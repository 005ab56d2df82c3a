"""Input embeddings, where a vision tower's fault or a client's bad embedding arrives.

A text-only model looks its embeddings up inside compiled code. A NaN from there reaches the first
layer's attention as a bad input.
"""

from typing import Any

from torch import Tensor

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.tracer.site import Site

_NAME = "input_embeddings"
_OPERANDS = OperandTable([Operand("inputs_embeds", "input", rule=layout.FINITE)])


def watch(plan: Plan) -> None:
    runner = plan.runner
    if not (runner.uses_inputs_embeds and runner.is_first_pp_rank):
        return
    backend = type(plan.model).__name__
    site = plan.add(Site(_NAME, "module", backend, "embeddings", _OPERANDS, group=_NAME))

    def probe(embeddings: Tensor | None, *_: Any, **__: Any) -> None:
        site.probe({"inputs_embeds": embeddings})

    observe(runner.model_state, "prepare_inputs_embeds", after=probe)
    observe(runner.model_state, "dummy_inputs_embeds", after=probe)
