"""The logits of the target model and of a draft model, and the rows of the head that are kept."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nanprobe.device import layout
from nanprobe.engines.common import formulas, selections
from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.older import runner_early_v2, runner_v1, sampler_early_v2, sampler_v1
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import sampler
from nanprobe.engines.vllm.sites.hidden_states import watch_output
from nanprobe.engines.vllm.weights import linears
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.dense import LOGITS
from nanprobe.tracer.site import Site
from nanprobe.tracer.writer.snapshots import Selection

if TYPE_CHECKING:
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

_ONE_ROW_A_REQUEST = {"AutoRegressiveSpeculator", "MultiModuleMTPSpeculator"}
_ONE_ROW_A_REQUEST |= runner_early_v2.ONE_ROW_A_REQUEST


def watch(plan: Plan) -> None:
    with plan.seam("final_hidden_states"):
        watch_output(plan)
    if not plan.seams.is_last_stage() or plan.runner.is_pooling_model:
        return
    for name, watch_one in (("logits", _watch_logits), ("sampler", _watch_sampler)):
        if getattr(plan.runner, "batch_sharder", None) is not None:  # from 0.29
            plan.skip(name, "batch-sharded sampling gives each rank its own rows")
            continue
        with plan.seam(name):
            watch_one(plan)


def _watch_logits(plan: Plan) -> None:
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    heads = [module for path, module in plan.modules() if path.endswith("lm_head")]
    backend = type(getattr(heads[0], "quant_method", heads[0]) if heads else plan.model).__name__
    head = heads[0] if heads and isinstance(heads[0], VocabParallelEmbedding) else None
    site = Site(
        "logits",
        LOGITS,
        backend,
        space=layout.LOGITS,
        scalars=_head_scalars(plan),
        weights=None if head is None else functools.partial(_select_head_rows, head),
        expects_poison=True,
        group="logits",
    )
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


def _head_scalars(plan: Plan) -> dict[str, Any]:
    """Record what is done to the head's output before the sampler gets it."""
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    if plan.config.lora_config:
        return {"unmodelled": ["LoRA adapters"]}
    owner = next((each for _, each in plan.modules() if "logits_processor" in each._modules), None)
    known = {"logits_processor", "lm_head"}
    if not (
        owner is not None
        and isinstance(processor := owner.logits_processor, LogitsProcessor)
        and formulas.uses_only(owner, "compute_logits", known)
    ):
        return {"unmodelled": ["this model's own way to compute logits"]}
    return {
        "soft_cap": processor.soft_cap,
        "logit_scale": processor.scale,
        "unmodelled": [],
    }


def _select_head_rows(head: VocabParallelEmbedding, snapshot: Snapshot) -> Selection:
    packed = None if linears.is_unquantized(head) else linears.parameters(head, "lm_head")
    return selections.head_rows(head, packed, snapshot)


def watch_draft(plan: Plan) -> None:
    speculator = plan.runner.speculator
    if speculator is None or (model := plan.runner.get_draft_model()) is None:
        return
    if _ONE_ROW_A_REQUEST.isdisjoint(kind.__name__ for kind in type(speculator).__mro__):
        plan.skip("the draft model", f"{type(speculator).__name__} drafts several rows at once")
        return
    site = add_draft_site(plan, model)

    def probe(logits: Tensor, hidden_states: Tensor, *_: object, **__: object) -> None:
        site.probe({"output": logits, "input": hidden_states})

    def probe_input(_: Tensor, hidden_states: Tensor, *__: object, **___: object) -> None:
        site.probe({"input": hidden_states})

    if runner_early_v2.drafts_through_model(speculator):
        runner_early_v2.listen_to_drafts(model, probe, probe_input)
        return
    observe(speculator, "compute_draft_logits", after=probe)
    observe(speculator, "get_draft_top_tokens", after=probe_input)  # which never gathers logits


def add_draft_site(plan: Plan, model: nn.Module) -> Site:
    # No group: vLLM may skip drafting in any step.
    backend = type(model).__name__
    site = Site(
        "draft.logits", LOGITS, backend, space=layout.DRAFT, expects_poison=True, model="draft"
    )
    return plan.add(site)
