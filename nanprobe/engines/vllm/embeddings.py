"""Input embeddings, where a vision tower's fault or a client's bad embedding arrives.

A text-only model looks its embeddings up inside compiled code. A NaN from there reaches the first
layer's attention as a bad input.
"""

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm.plan import Plan
from nanprobe.tracer.site import Site

_NAME = "input_embeddings"
_OPERANDS = OperandTable([Operand("inputs_embeds", "input", rule=layout.FINITE)])


def watch(plan: Plan) -> None:
    if not plan.seams.takes_embeddings():
        return
    backend = type(plan.model).__name__
    site = plan.add(Site(_NAME, "module", backend, "embeddings", _OPERANDS, group=_NAME))
    plan.seams.on_embeddings(lambda embeddings: site.probe({"inputs_embeds": embeddings}))
