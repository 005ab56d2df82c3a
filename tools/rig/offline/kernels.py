"""Puts the stand-ins where the kernels are defined, since no backend imports them here."""

from vllm.platforms import current_platform

from rig.inside import expert_kernels, recurrent_kernels, sampler_kernels
from rig.inside.binding import Binder
from rig.inside.modules import patchable
from rig.leaves import moe_nvfp4
from rig.leaves.injection import Injector, Site
from rig.offline import attention_kernels


def install(injector: Injector) -> Binder:
    """The operators keep their CPU kernels for as long as the result is alive."""
    current_platform.import_kernels()
    binder = Binder(injector, Site)

    attention_kernels.install(binder)
    patchable("vllm._custom_ops")
    expert_kernels.install_for_replay(binder)
    flashinfer = patchable("flashinfer")
    flashinfer.fp4_quantize = binder.function(
        flashinfer.fp4_quantize, "fp4_quantize", moe_nvfp4.quantize_in_flashinfer
    )
    recurrent_kernels.install(binder)
    sampler_kernels.install(binder)
    return binder
