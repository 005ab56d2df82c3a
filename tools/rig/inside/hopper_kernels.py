"""Swaps Hopper's kernels for MLA's decode, FA3's and FlashMLA's, for stand-ins."""

from collections.abc import Callable
from typing import Any

from rig.inside import dense_kernels
from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.leaves import flash

_BACKENDS = "vllm.v1.attention.backends.mla"


def install(binder: Binder) -> None:
    backend = patchable(f"{_BACKENDS}.flashattn_mla")
    backend.flash_attn_varlen_func = absorbed_decode(binder, backend.flash_attn_varlen_func)
    dense_kernels.scheduler(binder, backend)
    flashmla(binder, patchable(f"{_BACKENDS}.flashmla"))


def absorbed_decode(binder: Binder, real: Callable[..., Any]) -> Callable[..., Any]:
    return binder.function(real, "decode", flash.absorbed_decode, dense_kernels.FLASH_HINTS)


def flashmla(binder: Binder, module: Any) -> None:
    plan = ["tile_scheduler_metadata", "num_splits"]
    module.flash_mla_with_kvcache = binder.function(
        module.flash_mla_with_kvcache, "decode", flash.flashmla, plan
    )
    module.flash_mla_with_kvcache_fp8 = binder.function(
        module.flash_mla_with_kvcache_fp8, "decode", flash.flashmla_fp8, plan
    )
    module.get_mla_metadata_dense_fp8 = binder.function(
        module.get_mla_metadata_dense_fp8, "schedule", flash.flashmla_schedule
    )
