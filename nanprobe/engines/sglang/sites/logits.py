"""The hidden states that leave a model's layers, and the logits, before the sampler hides a NaN."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from nanprobe.device import layout
from nanprobe.engines.common import selections
from nanprobe.engines.common.classes import is_a
from nanprobe.engines.common.patching import observe
from nanprobe.engines.sglang.plan import Plan
from nanprobe.incident.snapshot import Snapshot
from nanprobe.operations.dense import HIDDEN_STATES, LOGITS
from nanprobe.tracer.site import Site
from nanprobe.tracer.writer.snapshots import Selection

if TYPE_CHECKING:
    from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput


def watch(plan: Plan) -> None:
    backend, modules = type(plan.model).__name__, list(plan.model.modules())
    name = "final_hidden_states" if plan.parallel.pp_group.is_last_rank else "stage_output"
    states = plan.add(Site(name, HIDDEN_STATES, backend, expects_poison=True, group=name))

    def probe_stage(result: Any, *_: Any, **__: Any) -> None:
        given = result.logits_output.tensors
        states.probe({name: given.get(name) for name in states.operands.codes})

    def probe_pooled(hidden_states: Tensor, *_: Any, **__: Any) -> None:
        states.probe({"hidden_states": hidden_states})

    if not plan.parallel.pp_group.is_last_rank:
        observe(plan.runner, "forward", after=probe_stage)
    elif plan.runner.is_generation:
        _Logits(plan, states, next(each for each in modules if is_a(each, "LogitsProcessor")))
    else:
        observe(
            next(each for each in modules if is_a(each, "Pooler")), "forward", before=probe_pooled
        )


class _Logits:
    def __init__(self, plan: Plan, states: Site, processor: LogitsProcessor | Any) -> None:
        self._states = states
        self._head: Any = None
        self._input: Tensor | None = None
        scalars = {
            "soft_cap": processor.final_logit_softcapping,
            "logit_scale": processor.logit_scale or 1,
            "unmodelled": ["LoRA adapters"] * bool(plan.arguments.get("enable_lora")),
        }
        self._site = Site(
            "logits",
            LOGITS,
            type(processor).__name__,
            space=layout.LOGITS,
            scalars=scalars,
            weights=self._select_weights,
            expects_poison=True,
            group="logits",
        )
        plan.add(self._site)
        observe(processor, "_get_logits", before=self._note_input)
        observe(processor, "forward", before=self._enter, after=self._probe)

    def _enter(
        self, input_ids: Tensor, hidden_states: Tensor, lm_head: Any, *_: Any, **__: Any
    ) -> None:
        self._head, self._input = lm_head, None
        # With sequence parallelism this is one rank's share, which is gathered next.
        is_whole = input_ids is None or len(hidden_states) >= len(input_ids)
        self._states.probe({"hidden_states": hidden_states if is_whole else None})

    def _note_input(self, hidden_states: Tensor, *_: Any, **__: Any) -> None:
        self._input = hidden_states

    def _probe(self, result: LogitsProcessorOutput, *_: Any, **__: Any) -> None:
        logits, given, self._input = result.next_token_logits, self._input, None
        # For a prompt's logprobs the head gets other rows, in chunks.
        is_own = logits is not None and given is not None and len(given) == len(logits)
        is_own &= getattr(result, "input_token_logprobs", None) is None
        self._site.probe({"output": logits, "input": given if is_own else None})

    def _select_weights(self, snapshot: Snapshot) -> Selection:
        head = self._head
        if not is_a(head, "VocabParallelEmbedding"):
            selection = Selection({})
            selection.missing.append("lm_head")
            return selection
        is_plain = type(head.quant_method).__name__.startswith("Unquantized")
        packed = None if is_plain else dict(head.named_parameters("lm_head"))
        return selections.head_rows(head, packed, snapshot)
