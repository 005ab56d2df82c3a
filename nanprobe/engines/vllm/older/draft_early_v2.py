"""The V2 runner's drafters of 0.27 to 0.33."""

from typing import Any

from nanprobe.engines.vllm.patching import Observer, observe

# Today all of these derive from `AutoRegressiveSpeculator`.
ONE_ROW_A_REQUEST = {
    "PlainDraftModelSpeculator",
    "StandaloneARSpeculator",
    "TargetDependentARSpeculator",
}


def is_present(speculator: Any) -> bool:
    """Up to 0.31 a drafter calls its model's head directly."""
    return not hasattr(speculator, "compute_draft_logits")


def listen(model: Any, on_logits: Observer, on_top_tokens: Observer) -> None:
    observe(model, "compute_logits", after=on_logits)
    if hasattr(model, "get_top_tokens"):
        observe(model, "get_top_tokens", after=on_top_tokens)
