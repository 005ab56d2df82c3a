"""The hidden states that enter a model's layers, and those that leave them.

A vision tower's fault or a client's bad embedding arrives in the input embeddings. A text-only
model looks its embeddings up inside compiled code, so it has no such site. A NaN from there
reaches the first layer's attention as a bad input.
"""

import torch

from nanprobe.engines.common.between import EMBEDDINGS_SITE
from nanprobe.engines.vllm.plan import Plan
from nanprobe.operations.dense import EMBEDDINGS, HIDDEN_STATES
from nanprobe.tracer.site import Site


def watch_embeddings(plan: Plan) -> None:
    if not plan.seams.takes_embeddings():
        return
    backend = type(plan.model).__name__
    site = plan.add(Site(EMBEDDINGS_SITE, EMBEDDINGS, backend, group=EMBEDDINGS_SITE))
    plan.seams.on_embeddings(lambda embeddings: site.probe({"inputs_embeds": embeddings}))


def watch_output(plan: Plan) -> None:
    from vllm.sequence import IntermediateTensors

    name = "final_hidden_states" if plan.seams.is_last_stage() else "stage_output"
    backend = type(plan.model).__name__
    site = plan.add(Site(name, HIDDEN_STATES, backend, expects_poison=True, group=name))

    def probe(result: torch.Tensor | IntermediateTensors | None) -> None:
        if isinstance(result, IntermediateTensors):  # on its way to the next pipeline stage
            site.probe({name: result.tensors.get(name) for name in site.operands.codes})
        else:
            site.probe({"hidden_states": result})

    plan.seams.on_model_output(probe)
