"""The part of the language model's head that a snapshot of the logits keeps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from nanprobe.engines.vllm import linears
from nanprobe.engines.vllm.plan import Plan
from nanprobe.incident.snapshot import Snapshot
from nanprobe.numerics.formats import non_finite
from nanprobe.reference.base import take
from nanprobe.tracer import functions
from nanprobe.tracer.evidence import Selection

if TYPE_CHECKING:
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

_ROWS = 64  # the whole head may exceed the arena


def scalars(plan: Plan) -> dict[str, Any]:
    """What becomes of the head's products on their way to the sampler."""
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    if plan.config.lora_config:
        return {"unmodelled": ["LoRA adapters"]}
    owner = next((each for _, each in plan.modules() if "logits_processor" in each._modules), None)
    known = {"logits_processor", "lm_head"}
    if not (
        owner is not None
        and isinstance(processor := owner.logits_processor, LogitsProcessor)
        and functions.uses_only(owner, "compute_logits", known)
    ):
        return {"unmodelled": ["this model's own way to compute logits"]}
    return {
        "soft_cap": processor.soft_cap,
        "logit_scale": processor.scale,
        "unmodelled": [],
    }


def select(head: VocabParallelEmbedding, snapshot: Snapshot) -> Selection:
    """The rows from the first bad logit on, or with none, those around this rank's largest."""
    selection, rows = Selection({}), snapshot.held_bad_rows()
    if "output" not in snapshot.tensors or not len(rows):
        return selection
    logits = take(snapshot.tensors["output"], rows[:1])[0]
    bad = non_finite(logits, allow_mask=True)
    start, stop = head.shard_indices.org_vocab_start_index, head.shard_indices.org_vocab_end_index
    own = logits[start:stop]
    if not linears.is_unquantized(head):
        # No reference reads a packed head, so only the search for a bad scale needs it.
        selection.update(linears.parameters(head, "lm_head") if bad.any() else {})
    elif bad[start:stop].any():
        first = int(bad[start:stop].nonzero()[0])
        selection.add(_rows(head, start, first, len(own)), needed=True)
    elif bad.any():
        selection.missing.append("another rank's part of lm_head")
    elif len(own):
        first = max(0, min(int(own.argmax()), len(own) - _ROWS))
        selection.add(_rows(head, start, first, len(own)), needed=False)
    return selection


def _rows(
    head: VocabParallelEmbedding, start: int, first: int, count: int
) -> dict[str, torch.Tensor]:
    """Past `count`, the head is padding."""
    whole = {name: getattr(head, name, None) for name in ("weight", "bias")}
    kept = slice(first, min(first + _ROWS, count))
    return {
        f"lm_head.{name}[{start + first}:]": tensor[kept]
        for name, tensor in whole.items()
        if tensor is not None
    }
