"""A draft model under the V1 runner of 0.18 to 0.33. Its logits lie outside every graph."""

from typing import Any

from torch import Tensor

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites import logits


def watch(plan: Plan) -> None:
    drafter = getattr(plan.runner, "drafter", None)
    if (model := getattr(drafter, "model", None)) is None:  # n-grams need none
        return
    if not hasattr(drafter, "_greedy_sample") or getattr(drafter, "parallel_drafting", False):
        plan.skip("the draft model", f"{type(drafter).__name__} drafts several rows at once")
        return
    site = logits.add_draft_site(plan, model)

    def probe(logits: Tensor | None, hidden_states: Tensor, *_: Any, **__: Any) -> None:
        # The later levels of a tree of drafts have several rows a request.
        if plan.batch and len(hidden_states) == len(plan.batch.request_ids):
            site.probe({"output": logits, "input": hidden_states})

    observe(model, "compute_logits", after=probe)
    if hasattr(model, "get_top_tokens"):  # which never gathers logits
        observe(model, "get_top_tokens", after=lambda _, *arguments: probe(None, *arguments))
