"""The V2 sampler of 0.27. It has the stages of today's, behind other signatures."""

from typing import Any

from torch import Tensor

from nanprobe.engines.vllm.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sampler import Scans, watch_stages


def is_present(runner: Any) -> bool:
    return not hasattr(runner.sampler, "_sample_random")


def watch(plan: Plan) -> None:
    sampler = plan.runner.sampler
    scans = Scans(plan, custom_processors=0, is_always_masked=False)

    def on_request(_: None, req_idx: int, prompt_len: int, sampling_params: Any) -> None:
        scans.on_request(None, req_idx, sampling_params)

    def on_chunk(
        logits: Tensor, slots: Tensor, idx_mapping_np: Any, pos: Tensor, *_: Any, **__: Any
    ) -> None:
        scans.on_chunk(logits, slots, slots, idx_mapping_np, pos)

    observe(sampler, "add_request", after=on_request)
    observe(sampler, "apply_sampling_params", before=on_chunk)
    # Nothing says whether a fused kernel drew. If one did, this scans the same logits again.
    observe(sampler, "sample", after=lambda result, *_, **__: scans.on_filtered(result[1]))
    watch_stages(plan, scans)
