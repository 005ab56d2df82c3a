"""The V2 sampler of 0.27 to 0.34. It has the stages of today's, behind other signatures."""

import inspect
from typing import Any

from torch import Tensor

from nanprobe.engines.common.patching import observe
from nanprobe.engines.vllm.plan import Plan
from nanprobe.engines.vllm.sites.sampler import Scans, custom_processors, sampler_of, watch_stages


def is_present(runner: Any) -> bool:
    return not hasattr(runner, "masked_token_ids")


def watch(plan: Plan) -> None:
    sampler = sampler_of(plan)
    custom = custom_processors(sampler) if hasattr(sampler, "logits_processors") else 0  # from 0.31
    scans = Scans(plan, custom, is_always_masked=False)

    def on_request(_: None, req_idx: int, *arguments: Any) -> None:
        scans.on_request(None, req_idx, arguments[-1])  # up to 0.30, after the prompt's length

    def on_chunk_in_0_27(
        logits: Tensor, slots: Tensor, idx_mapping_np: Any, pos: Tensor, *_: Any, **__: Any
    ) -> None:
        scans.on_chunk(logits, slots, slots, idx_mapping_np, pos)

    def on_drawn(result: tuple[Tensor, Tensor], *arguments: Any) -> None:
        if arguments[-1]:  # whether it was fused, under one of two names
            scans.on_fused(*result)
        else:
            scans.on_filtered(result[1])

    def on_drawn_either_way(result: tuple[Tensor, Tensor], *_: Any, **__: Any) -> None:
        """Scan both the draw and the logits. Up to 0.29, a fused kernel is not announced."""
        scans.on_fused(*result)
        scans.on_filtered(result[1])

    has_mapping = "idx_mapping" in inspect.signature(sampler.apply_sampling_params).parameters
    on_chunk = scans.on_chunk if has_mapping else on_chunk_in_0_27
    observe(sampler, "add_request", after=on_request)
    observe(sampler, "apply_sampling_params", before=on_chunk)
    if hasattr(sampler, "_sample_random"):
        observe(sampler, "_sample_random", after=on_drawn)
    else:
        observe(sampler, "sample", after=on_drawn_either_way)
    watch_stages(plan, scans)
