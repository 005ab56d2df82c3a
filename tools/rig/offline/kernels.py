"""Puts the stand-ins where the kernels are defined, since no backend imports them here."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from vllm.platforms import current_platform

from rig.inside import sampler_kernels
from rig.inside.binding import Binder, StandIn
from rig.inside.modules import patchable
from rig.leaves import moe_nvfp4
from rig.leaves.injection import Injector, Site
from rig.offline import attention_kernels

# Parameters that only size scratch memory or pick among equivalent kernels.
_HINTS = {"num_experts", "local_num_experts", "intermediate_size", "topk_group"}


def install(injector: Injector) -> Binder:
    """The operators keep their CPU kernels for as long as the result is alive."""
    current_platform.import_kernels()
    binder = Binder(injector, Site)

    def bound(real: Any, leaf: str, stand_in: StandIn, ignore: Collection[str] = ()) -> Any:
        hints = _HINTS & inspect.signature(real).parameters.keys()
        return binder.function(real, leaf, stand_in, [*hints, *ignore])

    def swap(module: str, name: str, *binding: Any) -> None:
        setattr(patchable(module), name, bound(getattr(patchable(module), name), *binding))

    attention_kernels.install(binder)
    patchable("vllm._custom_ops")
    binder.operator(torch.ops._C.scaled_fp4_quant.out, "fp4_quantize", moe_nvfp4.quantize_input)
    swap("flashinfer.fused_moe", "trtllm_fp4_block_scale_moe", "moe", moe_nvfp4.route_and_run)
    routed = ("moe", moe_nvfp4.run_routed, ["top_k", "n_group", "routing_method_type"])
    swap("flashinfer.fused_moe", "trtllm_fp4_block_scale_routed_moe", *routed)
    sampler_kernels.install(binder)
    return binder
