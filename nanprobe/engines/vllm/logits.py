"""The last hidden states, the logits and the sampler. All lie outside compiled code and graphs."""

import functools

import torch

from nanprobe.device import layout
from nanprobe.device.operands import Operand, OperandTable
from nanprobe.engines.vllm import lm_head, sampler
from nanprobe.engines.vllm.older import runner_v1, sampler_early_v2, sampler_v1
from nanprobe.engines.vllm.plan import Plan
from nanprobe.tracer.site import Site

# Nothing is computed at this site, so what it scans is its input.
_HIDDEN = OperandTable(
    Operand(name, "input", rule=layout.FINITE) for name in ("hidden_states", "residual")
)
LOGITS_OPERANDS = OperandTable(
    [
        Operand("output", "output", rule=layout.CANDIDATES),
        Operand("input", "input", rule=layout.FINITE),
    ]
)


def watch(plan: Plan) -> None:
    with plan.seam("final_hidden_states"):
        _watch_hidden_states(plan)
    if not plan.seams.is_last_stage() or plan.runner.is_pooling_model:
        return
    for name, watch_one in (("logits", _watch_logits), ("sampler", _watch_sampler)):
        if getattr(plan.runner, "batch_sharder", None) is not None:  # from 0.29
            plan.skip(name, "batch-sharded sampling gives each rank its own rows")
            continue
        with plan.seam(name):
            watch_one(plan)


def _watch_hidden_states(plan: Plan) -> None:
    from vllm.sequence import IntermediateTensors

    name = "final_hidden_states" if plan.seams.is_last_stage() else "stage_output"
    backend = type(plan.model).__name__
    site = plan.add(
        Site(name, "module", backend, "hidden_states", _HIDDEN, expects_poison=True, group=name)
    )

    def probe(result: torch.Tensor | IntermediateTensors | None) -> None:
        if isinstance(result, IntermediateTensors):  # on its way to the next pipeline stage
            site.probe({name: result.tensors.get(name) for name in _HIDDEN.codes})
        else:
            site.probe({"hidden_states": result})

    plan.seams.on_model_output(probe)


def _watch_logits(plan: Plan) -> None:
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    heads = [module for path, module in plan.modules() if path.endswith("lm_head")]
    backend = type(getattr(heads[0], "quant_method", heads[0]) if heads else plan.model).__name__
    site = Site(
        "logits", "logits", backend, "logits", LOGITS_OPERANDS, layout.LOGITS, group="logits"
    )
    site.expects_poison = True
    if heads and isinstance(heads[0], VocabParallelEmbedding):
        site.weights = functools.partial(lm_head.select, heads[0])
    site.scalars = lm_head.scalars(plan)
    plan.add(site)

    def probe(logits: torch.Tensor, hidden_states: torch.Tensor) -> None:
        site.probe({"output": logits, "input": hidden_states})

    plan.seams.on_logits(probe)


def _watch_sampler(plan: Plan) -> None:
    if runner_v1.is_present(plan.runner):
        sampler_v1.watch(plan)
    elif sampler_early_v2.is_present(plan.runner):
        sampler_early_v2.watch(plan)
    else:
        sampler.watch(plan)
