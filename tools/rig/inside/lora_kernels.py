"""Swaps LoRA's kernels for stand-ins. The layers and the wrapper that calls them stay vLLM's."""

import torch

from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.leaves import lora

# The real kernels find each adapter's rows by these, which say the same as the mapping.
_SORTED = (
    "token_indices_sorted_by_lora_ids",
    "num_tokens_per_lora",
    "lora_token_start_loc",
    "lora_ids",
    "num_active_loras",
)
_libraries: list[torch.library.Library] = []


def install(binder: Binder) -> None:
    _libraries.append(library := torch.library.Library("vllm", "IMPL"))
    for name, stand_in, ignore in (
        ("lora_shrink", lora.shrink, [*_SORTED, "split_k_reduction"]),
        ("lora_expand", lora.expand, _SORTED),
    ):
        real = getattr(patchable(f"vllm.lora.ops.triton_ops.{name}_op"), f"_{name}")
        leaf = binder.function(real, "lora", stand_in, ignore)
        library.impl(name, leaf, "CPU", allow_override=True)
