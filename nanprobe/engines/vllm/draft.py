"""A speculative draft model, watched at its logits.

Its layers see a different set of rows in each pass, and several passes may share one graph. Its
logits always have one row for each request. A draft's fault only costs accepted tokens, since
the target verifies them, so it is enough to know that the fault is the draft's.
"""

from torch import Tensor, nn

from nanprobe.device import layout
from nanprobe.engines.vllm.logits import LOGITS_OPERANDS
from nanprobe.engines.vllm.older import draft_early_v2
from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.tracer.site import Site

_ONE_ROW_A_REQUEST = {"AutoRegressiveSpeculator", "MultiModuleMTPSpeculator"}
_ONE_ROW_A_REQUEST |= draft_early_v2.ONE_ROW_A_REQUEST


def watch(plan: Plan) -> None:
    speculator = plan.runner.speculator
    if speculator is None or (model := plan.runner.get_draft_model()) is None:
        return
    if _ONE_ROW_A_REQUEST.isdisjoint(kind.__name__ for kind in type(speculator).__mro__):
        plan.skip("the draft model", f"{type(speculator).__name__} drafts several rows at once")
        return
    site = add_site(plan, model)

    def probe(logits: Tensor, hidden_states: Tensor, *_: object, **__: object) -> None:
        site.probe({"output": logits, "input": hidden_states})

    def probe_input(_: Tensor, hidden_states: Tensor, *__: object, **___: object) -> None:
        site.probe({"input": hidden_states})

    if draft_early_v2.is_present(speculator):
        draft_early_v2.listen(model, probe, probe_input)
        return
    observe(speculator, "compute_draft_logits", after=probe)
    observe(speculator, "get_draft_top_tokens", after=probe_input)  # which never gathers logits


def add_site(plan: Plan, model: nn.Module) -> Site:
    # No group: vLLM may skip drafting in any step.
    site = Site(
        "draft.logits", "logits", type(model).__name__, "logits", LOGITS_OPERANDS, layout.DRAFT
    )
    site.model, site.expects_poison = "draft", True
    return plan.add(site)
