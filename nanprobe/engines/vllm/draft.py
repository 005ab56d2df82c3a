"""A speculative draft model, watched at its logits.

Its layers see a different set of rows in each pass, and several passes may share one graph. Its
logits always have one row for each request. A draft's fault only costs accepted tokens, since
the target verifies them, so it is enough to know that the fault is the draft's.
"""

from typing import Any

from torch import Tensor

from nanprobe.device import layout
from nanprobe.engines.vllm.logits import LOGITS_OPERANDS
from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.tracer.site import Site

_ONE_ROW_A_REQUEST = {"AutoRegressiveSpeculator", "MultiModuleMTPSpeculator"}


def watch(plan: Plan) -> None:
    if getattr(plan.runner, "speculator", None) is None or not (
        model := plan.runner.get_draft_model()
    ):
        return
    speculator = plan.runner.speculator
    if _ONE_ROW_A_REQUEST.isdisjoint(kind.__name__ for kind in type(speculator).__mro__):
        plan.skip("the draft model", f"{type(speculator).__name__} drafts several rows at once")
        return
    site = add_site(plan, model)

    def probe(logits: Tensor, hidden_states: Tensor, *_: Any, **__: Any) -> None:
        site.probe({"output": logits, "input": hidden_states})

    def probe_input(_: Tensor, hidden_states: Tensor, *__: Any, **___: Any) -> None:
        site.probe({"input": hidden_states})

    observe(speculator, "compute_draft_logits", after=probe)
    observe(speculator, "get_draft_top_tokens", after=probe_input)  # which never gathers logits


def add_site(plan: Plan, model: Any) -> Site:
    # No group: vLLM may skip drafting in any step.
    site = Site(
        "draft.logits", "logits", type(model).__name__, "logits", LOGITS_OPERANDS, layout.DRAFT
    )
    site.model, site.expects_poison = "draft", True
    return plan.add(site)
